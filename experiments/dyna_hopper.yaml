# @package _global_
# The PPO planner on contact dynamics: a larger model and longer imagined episodes.
defaults:
  - override /loss: dyna
name: dyna_hopper
planner: ppo
total_steps: 100_000
env:
  id: Hopper-v5
loss:
  # Short-sighted, it learns to lunge; far-sighted, to stand still. One after the other, to hop.
  gamma: [[15_000, 0.98], [35_000, 0.995]]
  entropy_coeff: 0.0
  train_set_ratio: 0.9
model:
  init_log_std: -0.4
  learn_std: false  # millions of imagined steps would narrow it before the real ones found a gait
dynamics:
  every: 500
  updates: 300
  batch_size: 128
  hidden: [128, 128, 128]
imagination:
  iterations: 20
  max_novelty: 3
  num_envs: 128
  horizon: 32
rollout_length: 32
optimizer:
  lr: 1e-3
schedule_defaults:
  final_factor: 0.0
