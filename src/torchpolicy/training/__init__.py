"""Starts a run, resolves its config once, and drives its algorithm."""
