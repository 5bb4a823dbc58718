"""Learning from a replay: SAC and DQN as they act, and IQL from a dataset alone."""
