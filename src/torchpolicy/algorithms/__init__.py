"""Each is one `Algorithm` class. `base.py` has the interface."""
