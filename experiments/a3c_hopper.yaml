# @package _global_
defaults:
  - override /loss: a3c
  - override /optimizer: rmsprop
name: a3c_hopper
env:
  id: Hopper-v5
total_steps: 1_000_000
loss:
  entropy_coeff: 0.0
  gamma: 0.995  # far enough ahead to see a fall coming
  gae_lambda: 0.98  # with one update a rollout, the critic lags
  normalize_advantages: true
model:
  activation: tanh
  init_log_std: -0.5
rollout_length: 128
optimizer:
  lr: 1.5e-3
forgetting: {observations: 0, returns: 0}
