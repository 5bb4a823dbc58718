"""TorchPolicy, the network inside it, and the one update."""
