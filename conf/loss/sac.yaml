# @package _global_
defaults:
  - /optimizer: adam
  - /dataset
  - _self_

loss:
  _target_: torchpolicy.losses.sac
  algorithm: sac
  gamma: null       # null: 0.995, or 0.99 under 50,000 steps; in a goal env, at most 1 - 2 / its time limit
  n_step: 2
  pessimism: 1.0    # 1: the lowest of the critics' values; 0: their mean
  target_std: 0.15  # the temperature seeks the entropy of a Gaussian this wide, in bounds of -1 and 1
  action_cost: null # keeps the actor near the middle of its range; null: from 0.1 to 0 over 30% of the run
replay:
  capacity: 1_000_000
  start: null       # random steps before learning; null: a tenth of the run, up to 2,000
  updates_per_step: null  # null: 1, or 2 under 10,000 steps
  recency: 3        # 1 draws all steps alike; more favours the newer ones
  hindsight: auto   # relabelled steps for each real one; auto: 4 in a goal env
data:
  share: 0.5        # of each minibatch, from any data.source
model_defaults:     # what model= starts from
  _target_: torchpolicy.models.SoftActorCritic
  hidden: [128, 128]
  activation: relu
  distribution: {_target_: torchpolicy.spaces.distributions.SquashedGaussian}
model:
  layer_norm: true  # in the actor
  critic_hidden: [128, 128]
  critic_layer_norm: true
  critics: 2
  init_temperature: 0.003  # in the critic's normalised units
groups:
  critic: {target_rate: 0.01}
  actor: {every: 2}
  temperature: {every: 2}
total_steps: 100_000
env:
  num_envs: 1
rollout_length: 10  # steps of each env between updates
minibatch_size: 128
least_spread: 0.25  # an observed number is divided by no less than this share of its range so far
optimizer:
  lr: 1e-3
  eps: 1e-8
grad_clip: null
