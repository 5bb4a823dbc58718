"""The run directory and what is written to it or made from it."""
