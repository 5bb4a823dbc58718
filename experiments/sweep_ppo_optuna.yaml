# @package _global_
# Searches PPO's settings on one seed. Check the winner on others: it has been lucky on this one.
defaults:
  - override /loss: ppo
  - override /hydra/launcher: joblib
  - override /hydra/sweeper: optuna
name: sweep_ppo_optuna
total_steps: 50_000
eval:
  episodes: 30
hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 40
    n_jobs: 2
    sampler:
      seed: 0
    params:
      optimizer.lr: tag(log, interval(5e-5, 5e-3))
      loss.gamma: choice(0.9, 0.97, 0.99, 0.995)
      loss.entropy_coeff: tag(log, interval(1e-5, 3e-2))
      epochs: choice(4, 10)
