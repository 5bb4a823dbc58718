"""Runs ordinary torch functions without Python's and autograd's cost for each operation."""

from torchpolicy.fastpath.modes import Mode, Modes
from torchpolicy.fastpath.program import Program
from torchpolicy.fastpath.repeated import Repeated

__all__ = ["Mode", "Modes", "Program", "Repeated"]
