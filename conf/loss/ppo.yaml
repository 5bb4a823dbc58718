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
  max_kl: 0.025    # holds the learning rate below optimizer.lr where an iteration would move the policy further
  target_kl: null  # ends an iteration's epochs once the KL passes 1.5 times this
  value_coeff: 0.5
  entropy_coeff: null  # null: 0; with images and discrete actions, 0.01
  normalize_advantages: true
workers: auto  # processes that divide the envs and each minibatch; auto: several where that pays
env:
  num_envs: 8
rollout_length: null  # null: 32 to 256, for about 128 rollouts in the run; with images, at least 1,024 steps in all
forgetting:  # the normalisers weigh the n-th step by n to this power, so that a wild start fades
  observations: 3
  returns: 15
postprocess: null  # changes the rewards or replaces GAE: +postprocess._target_=my_module.step
minibatch_size: 256
epochs: 10
optimizer:
  lr: null  # null: 2e-3; with init_from, 3e-4; with images, 3e-4, or under 200,000 steps 1e-3
grad_clip: 0.5
