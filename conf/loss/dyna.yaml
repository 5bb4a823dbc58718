# @package _global_
defaults:
  - /optimizer: adam
  - /dataset  # data.source seeds the replay
  - _self_
# Where a null stands for two values, the second is for total_steps=0: learning from data alone.
planner: auto  # counts, for finite worlds; or ppo, in an ensemble. For larger bodies, auto is loss=dyna_sac
loss:
  _target_: torchpolicy.losses.ppo  # what the policy minimises in imagination
  algorithm: dyna
  gamma: null                 # null: 0.98; 0.99
  gae_lambda: 0.95
  clip: 0.2
  target_kl: null
  value_coeff: 0.5
  entropy_coeff: null         # null: 0.05; 0
  normalize_advantages: true
  train_set_ratio: null       # of the real steps; the rest validate the model; null: 0.97; 0.9
  predict_reward: true        # false needs a reward_function
  reward_function: null       # my_module.reward, called with (obs, action, next_obs)
  termination_function: null  # likewise; null: the model predicts it
dynamics:
  every: null     # real steps between fits; null: a tenth of the run, from 50 to 250
  updates: null   # in each fit; null: 500; 3,000. More in the first fit to a large dataset
  batch_size: null  # for each member; null: 64; 128
  members: 5
  elites: null    # how many of them imagine: the best on validation; null: all
  hidden: null    # null: three layers of 64; of 128
  objective: gaussian  # gaussian (a likelihood), mse, or norm (the error's Euclidean norm)
  optimizer:
    _target_: torch.optim.AdamW
    lr: 2e-3
    weight_decay: 0.01
  grad_clip: 10
imagination:
  iterations: null  # after each fit, each one rollout and its epochs; null: 30; 300
  num_envs: 256
  horizon: null   # the longest imagined episode: a number, or (real step, value) points; null: 16; 32
  max_novelty: null  # ends an episode at a step this many times as novel as is usual; null: never; 3
  curiosity: 2    # rewards states far from those seen, in the first half of the run
  pessimism: 1    # with total_steps=0: the cost of a step that the data does not cover
total_steps: 5_000
env:
  num_envs: 1     # real ones
rollout_length: 16
postprocess: null  # changes the rewards or replaces GAE: +postprocess._target_=my_module.step
minibatch_size: 1024
epochs: 4
optimizer:
  lr: null        # null: 6e-3; 1e-3
grad_clip: 0.5
schedule_defaults:
  final_factor: 0.3  # of a falling rate, since the last rounds have the best model
eval:
  every: 0
  episodes: 3
  max_steps: 1_000
