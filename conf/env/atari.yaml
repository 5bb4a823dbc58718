# Machado et al. 2018: sticky actions, no end on a lost life, 4 stacked 84x84 grey frames.
defaults: [gymnasium, _self_]
id: ALE/Pong-v5
kwargs:
  frameskip: 1  # the wrapper skips frames, and pools the last two
wrappers:
  - {_target_: gymnasium.wrappers.AtariPreprocessing, frame_skip: 4, noop_max: 30}
  - {_target_: gymnasium.wrappers.FrameStackObservation, stack_size: 4}
reward_clip: 1
