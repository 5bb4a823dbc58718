"""DYNA: a model of the env, and a policy that is trained in it."""
