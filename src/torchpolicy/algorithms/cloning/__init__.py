"""Learning from an expert: from its demonstrations, or by asking it."""
