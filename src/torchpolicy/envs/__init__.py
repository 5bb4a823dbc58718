"""One interface to a batch of envs, and what implements it."""
