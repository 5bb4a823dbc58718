# @package _global_
defaults:
  - /optimizer: adam
  - _self_
loss:
  _target_: torchpolicy.losses.actor_critic
  algorithm: a2c
  gamma: null  # null: 0.995, to see a slow drift end badly; with continuous actions, 0.99
  gae_lambda: 0.95
  value_coeff: 0.5
  entropy_coeff: 0.005
  normalize_advantages: null  # null: only with continuous actions
model_defaults:  # what model= starts from
  activation: null  # null: relu; with continuous actions, tanh
optimizer_defaults:  # and optimizer=
  betas: [0.5, 0.99]  # more momentum would overshoot, with one step a rollout
workers: auto  # processes that divide the envs and each minibatch; auto: several where that pays
env:
  num_envs: 8
rollout_length: 16
forgetting:  # the normalisers weigh the n-th step by n to this power, so that a wild start fades
  observations: 0  # one step a rollout cannot keep up with inputs that shift
  returns: 15
postprocess: null  # changes the rewards or replaces GAE: +postprocess._target_=my_module.step
minibatch_size: null  # the whole rollout
epochs: 1
optimizer:
  lr: null  # null: 2e-3; with images or init_from, 3e-4
grad_clip: 0.5
