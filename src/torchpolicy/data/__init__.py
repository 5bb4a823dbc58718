"""Logged steps: read from many formats, checked against their spaces, and written to Minari."""
