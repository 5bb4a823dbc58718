# @package _global_
defaults:
  - override /loss: ppo
name: ppo_hopper
env:
  id: Hopper-v5
total_steps: 1_000_000
loss:
  max_kl: null
  gamma: 0.995  # far enough ahead to see a fall coming
model:
  init_log_std: -0.5
minibatch_size: 256
optimizer:
  lr: 3e-4
rollout_length: 256
forgetting: {observations: 0, returns: 0}
