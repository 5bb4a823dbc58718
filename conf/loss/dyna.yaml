# @package _global_
defaults:
  - /optimizer: adam
  - _self_
loss:
  _target_: torchpolicy.losses.ppo  # what the policy minimises in imagination
  algorithm: dyna
  gamma: 0.98
  gae_lambda: 0.95
  clip: 0.2
  target_kl: null
  value_coeff: 0.5
  entropy_coeff: 0.01
  normalize_advantages: true
  train_set_ratio: 0.9        # of the real steps; the rest validate the model
  predict_reward: true        # false needs a reward_function
  reward_function: null       # my_module.reward, called with (obs, action, next_obs)
  termination_function: null  # likewise; null: the model predicts it
dynamics:
  every: 250      # real steps between fits
  updates: 500    # in each fit
  batch_size: 64  # for each member
  members: 5
  elites: null    # how many of them imagine: the best on validation; null: all
  hidden: [64, 64, 64]
  objective: gaussian  # gaussian (a likelihood), mse, or norm (the error's Euclidean norm)
  optimizer:
    _target_: torch.optim.AdamW
    lr: 2e-3
    weight_decay: 0.01
  grad_clip: 10
imagination:
  iterations: 20  # after each fit; each is one rollout and its epochs
  num_envs: 256
  horizon: 16     # the longest imagined episode: a number, or (real step, value) points
  max_novelty: 3  # cuts an episode where the members disagree this many times more than is usual
  curiosity: 2    # rewards novelty, until a termination and a reward are seen, or half the run
data:
  source: null    # seeds the replay: a Minari id or folder, or a .npz file
total_steps: 5_000
env:
  num_envs: 1     # real ones
rollout_length: 16
postprocess: null  # changes the rewards or replaces GAE: +postprocess._target_=my_module.step
minibatch_size: 1024
epochs: 4
optimizer:
  lr: 3e-3
grad_clip: 0.5
eval:
  every: 0
  episodes: 3
  max_steps: 1_000
