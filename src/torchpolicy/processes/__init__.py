"""Child processes, torchrun's ranks, Ray, and signals."""
