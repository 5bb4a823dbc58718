# @package _global_
defaults:
  - /optimizer: adam
  - _self_
loss:
  _target_: torchpolicy.losses.behaviour_cloning
  algorithm: dagger
  entropy_coeff: 0.0
data:
  expert: null        # a run, or my_module.function from one observation to one action
  expert_share: null  # of the steps, in which it acts too; null: from 1 to 0 over a quarter of the run
model_defaults:       # what model= starts from
  hidden: [128, 128]
total_steps: 10_000   # each asks for one label
env:
  id: null            # that of the expert's run
  num_envs: 1
rollout_length: 100   # steps of each env between updates
restart_every: 200    # steps of each env, in the first half of the run, to see more starts; 0: never
updates_per_step: 2
minibatch_size: 256
optimizer:
  lr: 3e-3
grad_clip: 1.0
