# @package _global_
# Name the card that was shown four steps ago. Needs `pip install popgym`.
defaults:
  - override /loss: ppo
  - override /model: lstm
name: ppo_memory
env:
  id: popgym:popgym-RepeatPreviousEasy-v0
total_steps: 100_000
rollout_length: 128
loss:
  max_kl: null
  gamma: 0.5  # a choice affects only its own reward
epochs: 4
minibatch_size: 256
optimizer:
  lr: 5e-3
forgetting: {observations: 0, returns: 0}
