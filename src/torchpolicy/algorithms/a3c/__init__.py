"""A3C: workers compute gradients, and an engine applies them as they come."""
