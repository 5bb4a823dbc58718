# @package _global_
defaults:
  - override /loss: ppo
name: ppo_pendulum
env:
  id: Pendulum-v1
total_steps: 100_000
rollout_length: 128
loss:
  max_kl: null
  gamma: 0.95
optimizer:
  lr: 1e-3
eval:
  episodes: 100  # the return depends heavily on the start state
minibatch_size: 128
forgetting: {observations: 0, returns: 0}
