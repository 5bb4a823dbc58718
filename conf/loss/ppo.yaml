# @package _global_
defaults:
  - /optimizer: adam
  - _self_
loss:
  _target_: torchpolicy.losses.ppo
  algorithm: ppo
  gamma: 0.99
  gae_lambda: 0.95
  clip: 0.2
  target_kl: null  # ends an iteration's epochs once the KL passes 1.5 times this
  value_coeff: 0.5
  entropy_coeff: 0.0
  normalize_advantages: true
workers: auto  # processes that divide the envs and each minibatch; auto: several where that pays
env:
  num_envs: 8
rollout_length: 256
postprocess: null  # changes the rewards or replaces GAE: +postprocess._target_=my_module.step
minibatch_size: 128
epochs: 10
optimizer:
  lr: 3e-4
grad_clip: 0.5
