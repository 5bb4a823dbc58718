# @package _global_
defaults:
  - /optimizer: adam
  - /dataset
  - _self_
loss:
  _target_: torchpolicy.losses.iql
  algorithm: iql
  gamma: 0.997      # at 0.99 it prefers a quick gain to a fall that comes later
  n_step: 5
  expectile: 0.7    # 0.5 values the logged behaviour; nearer 1, its best actions
  beta: 2.0         # an action's weight is exp(beta x its advantage over their spread); 0 clones
  max_weight: 100
model_defaults:     # what model= starts from
  _target_: torchpolicy.models.ImplicitActorCritic
  hidden: [128, 128]
  activation: relu
model:
  critic_hidden: [128, 128]  # of the actions' values
  critic_layer_norm: true
  critics: 2
groups:
  action_values: {target_rate: 0.02}
env:
  id: null          # the one that the dataset names, if any
  num_envs: 10      # for evaluation
epochs: null        # null: enough for 20,000 updates, from 5 to 1,000
minibatch_size: 256
least_spread: 0     # an observed number is divided by no less than this share of its range
optimizer:
  lr: 1e-3
  eps: 1e-8
grad_clip: null
eval:
  every: 0
