# @package _global_
# Walk to the goal from a random start, seeing 28x28 pixels. Needs `pip install minigrid`.
defaults:
  - override /loss: ppo
name: ppo_pixels
env:
  id: minigrid:MiniGrid-Empty-Random-6x6-v0
  wrappers:
    - {_target_: minigrid.wrappers.RGBImgPartialObsWrapper, tile_size: 4}
    - minigrid.wrappers.ImgObsWrapper
total_steps: 30_000
rollout_length: 128
loss:
  max_kl: null
  entropy_coeff: 0.0
  gamma: 0.95
epochs: 4
optimizer:
  lr: 1e-3
minibatch_size: 128
forgetting: {observations: 0, returns: 0}
