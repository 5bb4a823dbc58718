# @package _global_
defaults:
  - override /loss: ppo
name: ppo_halfcheetah
env:
  id: HalfCheetah-v5
  num_envs: 4
total_steps: 1_000_000
loss:
  max_kl: null
  gamma: [[300_000, 0.98], [600_000, 0.99]]  # once it is fast, it must see a tumble coming
  # Low from the start, or with more noise, it often flips over and runs on its back.
  gae_lambda: [[150_000, 0.97], [400_000, 0.9]]
model:
  hidden: [256, 256]
  activation: relu
  init_log_std: -1
rollout_length: 512
minibatch_size: 256
optimizer:
  lr: 2.5e-4
forgetting: {observations: 0, returns: 0}
