# @package _global_
defaults:
  - override /loss: a3c
  - override /optimizer: rmsprop
name: a3c_pendulum
env:
  id: Pendulum-v1
  num_envs: 32
total_steps: 500_000
loss:
  entropy_coeff: 0.0
  normalize_advantages: false
  gamma: 0.95
  gae_lambda: 0.5
model:
  activation: relu
  init_log_std: -0.7
rollout_length: 2  # many small updates, each on unrelated states
optimizer:
  lr: 1e-3
  eps: 1e-5
eval:
  episodes: 100  # the return depends heavily on the start state
forgetting: {observations: 0, returns: 0}
