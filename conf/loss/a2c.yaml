# @package _global_
defaults: [a3c, _self_]  # the same loss and settings, in step
loss:
  algorithm: a2c
workers: auto  # processes that divide the envs and each minibatch; auto: several where that pays
minibatch_size: null  # the whole rollout
epochs: 1
