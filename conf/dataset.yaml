# @package _global_
data:
  source: null    # a table, an HDF5 or .npz file, a folder of those, LeRobot's folder, or a Minari id
  columns:        # of a table
    observations: null       # [level,flow]; * stands for any text
    actions: null
    rewards: null            # these five name one column each; null: one with the usual name; false: none
    episode: null
    env: null                # which of several envs logged the row
    terminals: null          # 1 where an episode terminated
    timeouts: null           # 1 where it was cut
    next_observations: null  # null: the next row's
  actions: auto   # discrete or continuous, where no env says which
