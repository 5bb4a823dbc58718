# @package _global_
defaults:
  - override /loss: ppo
name: ppo_hopper
env:
  id: Hopper-v5
total_steps: 1_000_000
loss:
  gamma: 0.995  # far enough ahead to see a fall coming
model:
  init_log_std: -0.5
minibatch_size: 256
