import math

import pytest
import torch

from torchpolicy.losses.dynamics import euclidean_norm, gaussian_likelihood, squared_error


def test_the_objectives_on_fixed_numbers():
    error = torch.tensor([[3.0, 4.0]])
    assert euclidean_norm(error).item() == 5
    assert squared_error(error).item() == 25
    surprise = gaussian_likelihood(error, torch.full((1, 2), math.log(2)))
    assert surprise.item() == pytest.approx(25 / 8 + 2 * math.log(2))


def test_a_perfect_prediction_has_a_zero_gradient_under_the_norm():
    error = torch.zeros(2, 3, requires_grad=True)
    euclidean_norm(error).mean().backward()
    assert not error.grad.any()


def test_the_likelihood_is_least_where_the_deviation_is_the_errors():
    log_std = torch.tensor([math.log(3.0)], requires_grad=True)
    gaussian_likelihood(torch.tensor([[3.0], [-3.0]]), log_std.expand(2, 1)).sum().backward()
    assert log_std.grad.item() == pytest.approx(0, abs=1e-5)
