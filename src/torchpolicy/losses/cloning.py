"""Learning from demonstrations."""

from torch import Tensor

from torchpolicy.losses.interface import Batch, Loss, Output


def behaviour_cloning(output: Output, batch: Batch, *, entropy_coeff: Tensor) -> Loss:
    """The mean negative log-likelihood of the demonstrated actions (Pomerleau 1991)."""
    nll, entropy = -output.logp.mean(), output.entropy.mean()
    return nll - entropy_coeff * entropy, {"loss/policy": nll, "loss/entropy": entropy}
