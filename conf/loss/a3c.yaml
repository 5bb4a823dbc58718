# @package _global_
defaults:
  - /optimizer: adam
  - _self_
loss:
  _target_: torchpolicy.losses.actor_critic
  algorithm: a3c
  gamma: null  # null: 0.995, to see a slow drift end badly; with continuous actions, 0.99
  gae_lambda: 0.95
  value_coeff: 0.5
  entropy_coeff: 0.005
  bounds_coeff: null  # draws back a mean action from beyond its bounds; null: 0.02, where the loss names it
  normalize_advantages: null  # null: only with continuous actions
model_defaults:  # what model= starts from
  activation: null  # null: tanh; with discrete actions and 200,000 steps or more, relu
optimizer_defaults:  # and optimizer=
  betas: [0.5, 0.99]  # more momentum would overshoot, with one step a rollout
workers: 2
env:
  num_envs: 8  # in a3c, for each worker
rollout_length: 16
forgetting:  # the normalisers weigh the n-th step by n to this power, so that a wild start fades
  observations: 0  # one step a rollout cannot keep up with inputs that shift
  returns: null  # null: 15; with discrete actions and under 200,000 steps, 0
postprocess: null  # changes the rewards or replaces GAE: +postprocess._target_=my_module.step
optimizer:
  lr: null  # null: 2e-3; with init_from, 3e-4; with images, 3e-4, or under 200,000 steps 1e-3
grad_clip: 0.5
