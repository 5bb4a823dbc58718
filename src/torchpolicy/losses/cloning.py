"""Learning from demonstrations."""

from torch import Tensor

from torchpolicy.losses.policy_gradient import Batch, Loss, Output


def behaviour_cloning(output: Output, batch: Batch, *, entropy_coeff: Tensor) -> Loss:
    """The mean negative log-likelihood of the demonstrated actions (Pomerleau 1991)."""
    surprise, entropy = -output.logp.mean(), output.entropy.mean()
    return surprise - entropy_coeff * entropy, {"loss/policy": surprise, "loss/entropy": entropy}
