"""The one loop, and what each algorithm does in an iteration of it."""
