"""Where users add to a policy without editing the package."""

from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from torchpolicy.policy.policy import TorchPolicy


class Hooks:
    """Subclass this and name it in `hooks._target_`. Hooks are plain Python, never compiled."""

    def process_gradients(self, gradients: dict[str, Tensor]) -> None:
        """Changes the gradients in place, by parameter name, before they are clipped."""

    def extra_outputs(self, tensors: dict[str, Tensor], timestep: int) -> dict[str, Tensor]:
        """More entries for `compute_actions`' `extra`, from that call's inputs and outputs."""
        return {}

    def statistics(self, policy: "TorchPolicy") -> dict[str, float]:
        """More TensorBoard scalars, by tag. Called whenever the run logs."""
        return {}
