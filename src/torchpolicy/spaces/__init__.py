"""Gymnasium spaces to tensors and back."""
