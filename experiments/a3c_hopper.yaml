# @package _global_
defaults:
  - override /loss: a3c
name: a3c_hopper
env:
  id: Hopper-v5
total_steps: 1_000_000
loss:
  gamma: 0.995  # far enough ahead to see a fall coming
  normalize_advantages: true
model:
  init_log_std: -0.5
rollout_length: 64
optimizer:
  lr: 1e-3
