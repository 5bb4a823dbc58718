# @package _global_
# Contact dynamics: a larger model and longer imagined episodes.
defaults:
  - override /loss: dyna
name: dyna_hopper
total_steps: 100_000
env:
  id: Hopper-v5
loss:
  gamma: 0.995  # at 0.99, one lunge is worth more than staying up
  entropy_coeff: 0.0
model:
  init_log_std: -0.4
  learn_std: false  # millions of imagined steps would narrow it before the real ones found a gait
dynamics:
  every: 500
  updates: 300
  batch_size: 128
  hidden: [128, 128, 128]
imagination:
  num_envs: 128
  horizon: 32
rollout_length: 32
optimizer:
  lr: 1e-3
