# @package _global_
defaults:
  - /optimizer: adam
  - /dataset
  - override /exploration: persistent
  - _self_

loss:
  _target_: torchpolicy.losses.dqn
  algorithm: dqn
  gamma: null       # null: 0.99; in a goal env, at most 1 - 2 / its time limit
  n_step: 3
  double: true
  huber: 1.0        # errors past this many normalised units count linearly
replay:
  capacity: 1_000_000
  start: null       # random steps before learning; null: a tenth of the run, up to 2,000
  updates_per_step: 0.25
  recency: 1        # 1 draws all steps alike; more favours the newer ones
  hindsight: auto   # relabelled steps for each real one; auto: 4 in a goal env
data:
  share: 0.5        # of each minibatch, from any data.source
model_defaults:     # what model= starts from
  _target_: torchpolicy.models.QNetwork
  hidden: [128, 128]
  activation: relu
model:
  layer_norm: true
  dueling: true
  outputs_are_values: true  # so compute_actions' value is the best legal action's
groups:
  model: {target_rate: 0.02}
total_steps: 100_000
env:
  num_envs: 1
rollout_length: 20  # steps of each env between updates
minibatch_size: 128
least_spread: 0.15  # an observed number is divided by no less than this share of its range so far
optimizer:
  lr: 1e-3
  eps: 1e-8
grad_clip: null
