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
