# @package _global_
defaults:
  - override /loss: ppo
name: ppo_walker
env:
  id: Walker2d-v5
total_steps: 1_000_000
model:
  hidden: [128, 128]
  init_log_std: -0.7
rollout_length: 512
minibatch_size: 256
loss:
  max_kl: null
optimizer:
  lr: 3e-4
forgetting: {observations: 0, returns: 0}
