"""Learning from a replay: the one algorithm behind SAC and DQN."""
