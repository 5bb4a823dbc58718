# @package _global_
# SAC on real and imagined steps. loss=dyna turns to it for larger bodies.
defaults:
  - sac
  - _self_

loss:
  algorithm: dyna_sac
  gamma: 0.99
  train_set_ratio: 0.97  # these, and the dynamics' keys, are as in loss=dyna
  predict_reward: true
  reward_function: null
  termination_function: null
replay:
  start: 1000
  updates_per_step: 6
  hindsight: 0
dynamics:
  every: 250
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
