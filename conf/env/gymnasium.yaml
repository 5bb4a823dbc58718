kwargs: {}          # for gymnasium.make: +env.kwargs.NAME=VALUE
wrappers: []        # innermost first: [{_target_: module.Wrapper, argument: 1}]
backend: auto       # sync: in process; async: in subprocesses; tensor: in torch; envpool: in C++
processes: auto     # of async; auto: one for each env, or for each core with Gymnasium's own envs
action_masks: true  # obey the env's invalid-action masks, if it has any
reward_clip: null   # learn from rewards clipped to this size; returns are reported unclipped
log_info: []        # keys of an episode's last info, logged as episode/KEY
replay_on_resume: true  # repeats actions to resume exactly; false, as for hardware: new episodes
