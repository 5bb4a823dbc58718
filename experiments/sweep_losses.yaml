# @package _global_
# Which loss and learning rate suit an env: add env.id= and total_steps=. 18 runs.
defaults:
  - override /hydra/launcher: joblib
name: sweep_losses
total_steps: 50_000
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      loss: a2c,ppo
      optimizer.lr: 1e-4,5e-4,2e-3
      seed: 0,1,2
