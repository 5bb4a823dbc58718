# @package _global_
defaults:
  - /optimizer: adam
  - /dataset
  - _self_
loss:
  _target_: torchpolicy.losses.behaviour_cloning
  algorithm: bc
  entropy_coeff: 0.0
data:
  validation_ratio: 0.1  # of the episodes
  patience: null         # epochs without a better validation loss; null: a quarter of them all
env:
  id: null               # the one that the dataset names, if any
  num_envs: 10           # for evaluation
epochs: null             # null: enough for 10,000 updates, from 5 to 1,000
minibatch_size: 256
optimizer:
  lr: 3e-3
grad_clip: 1.0
eval:
  every: 0
