import pytest
import torch
from torch import optim

from torchpolicy.policy.optimizers import is_fused_adam, step_fused_adam, unwrapped


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.1, "maximize": True, "eps": 0.01}])
def test_the_direct_step_gives_the_bits_of_torchs_own(kind, options):
    def trained(kind, step):
        torch.manual_seed(0)
        always, seldom = torch.randn(37), torch.randn(5)
        groups = [{"params": [always]}, {"params": [seldom], "betas": (0.5, 0.9)}]
        optimizer = kind(groups, fused=True, **options)
        for update in range(1, 8):
            optimizer.param_groups[0]["lr"] = 0.1 / update
            always.grad, seldom.grad = torch.randn(37), None if update % 3 else torch.randn(5)
            step(optimizer)
        return always, seldom, optimizer.state_dict()["state"]

    ours, theirs = trained(unwrapped(kind), step_fused_adam), trained(kind, lambda x: x.step())
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_other_optimizers_keep_their_own_step():
    weights = [torch.ones(1)]
    assert is_fused_adam(optim.AdamW(weights, fused=True))
    others = optim.Adam(weights), optim.Adam(weights, fused=True, amsgrad=True), optim.SGD(weights)
    assert not any(map(is_fused_adam, others))
