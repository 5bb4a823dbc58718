"""Demonstrations: read from Minari or .npz, checked against their spaces, and written to Minari."""
