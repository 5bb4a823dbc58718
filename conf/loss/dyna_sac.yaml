# @package _global_
# SAC on real and imagined steps. loss=dyna turns to it for larger bodies.
defaults:
  - sac
  - _self_

planner: auto  # as in loss=dyna; the others need that one
loss:
  algorithm: dyna_sac
  gamma: 0.995
  n_step: 3
  pessimism: 0.0  # with so many updates, the lower critic holds the policy at its first gait
  train_set_ratio: 0.97  # these, and the dynamics' keys, are as in loss=dyna
  predict_reward: true
  reward_function: null
  termination_function: null
  action_cost: null  # null: from 0.3 to 0 over 30% of the run
replay:
  start: null  # null: a tenth of the run, up to 330
  updates_per_step: null  # null: 100,000 in the run, and from 1 to 8 a step
  hindsight: 0
dynamics:
  every: null  # null: a sixtieth of the run, from 100 to 1,000
  updates: 250
  batch_size: 128
  members: 4
  elites: null
  hidden: [128, 128, 128]
  objective: gaussian
  optimizer:
    _target_: torch.optim.AdamW
    lr: 2e-3
    weight_decay: 0.01
  grad_clip: 10
imagination:
  share: 0.75    # of each minibatch
  num_envs: 128  # imagined episodes after every rollout_length real steps
  horizon: 6     # their length: a number, or (real step, value) points
  capacity: 40_000
total_steps: 30_000
eval:
  every: 0
  episodes: 3
  max_steps: 1_000
