"""Acting in envs and recording it: rollouts, transitions, a replay, whole episodes."""
