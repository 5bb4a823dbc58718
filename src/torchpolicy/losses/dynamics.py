"""Objectives for a predicted change in observation. Each gives one number for each row.

`error` is the prediction less the truth, [..., size], in standard deviations of that change.
"""

from torch import Tensor


def euclidean_norm(error: Tensor) -> Tensor:
    # The norm has no derivative at a perfect prediction; this makes it zero there.
    return error.square().sum(-1).clamp(min=1e-12).sqrt()


def squared_error(error: Tensor) -> Tensor:
    return error.square().sum(-1)


def gaussian_likelihood(error: Tensor, log_std: Tensor) -> Tensor:
    """The negative log-likelihood, less its constant.

    Its gradients are scaled by the deviation (Seitzer et al. 2022, with beta = 0.5). That leaves
    the optimum where it is, but keeps the model from giving up on the rows that it finds hard.
    """
    nll = 0.5 * (error * (-log_std).exp()).square() + log_std
    scaled = nll * log_std.detach().exp()
    return (scaled + (nll - scaled).detach()).sum(-1)
