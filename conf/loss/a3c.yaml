# @package _global_
defaults:
  - /optimizer: adam
  - _self_
loss:
  _target_: torchpolicy.losses.actor_critic
  algorithm: a3c
  gamma: 0.995  # far enough ahead to see a slow drift end badly
  gae_lambda: 0.95
  value_coeff: 0.5
  entropy_coeff: 0.01
  normalize_advantages: true
model_defaults:  # what model= starts from
  activation: relu
workers: 2
env:
  num_envs: 8  # per worker
rollout_length: 16
forgetting:  # the normalisers weigh the n-th step by n to this power, so that a wild start fades
  observations: 3
  returns: 15
postprocess: null  # changes the rewards or replaces GAE: +postprocess._target_=my_module.step
optimizer:
  lr: null  # null: 2e-3; with images or from a clone, 3e-4
grad_clip: 0.5
