"""Runs ordinary torch functions without Python's and autograd's cost for each operation."""

from torchpolicy.fastpath.program import Mode, Program
from torchpolicy.fastpath.repeated import Repeated

__all__ = ["Mode", "Program", "Repeated"]
