import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from torchpolicy.fastpath import Mode, Program, rewrites
from torchpolicy.fastpath.fusions import rational_tanh

ODD = [0.0, -0.0, 0.5, 1.5, -2.5, 7.0, 1e30, -1e-30, torch.inf, -torch.inf, torch.nan]


def everything(inputs):
    x, y, n = inputs["x"], inputs["y"], inputs["n"]
    results = [x + y, x - 2, 1 - x, x * y[:1], x / y, x % 3, n % 3, -x, x.abs(), x.round(), x**2]
    results += [x.exp(), x.log(), x.sqrt(), x.tanh(), x.reciprocal(), x.minimum(y), x.maximum(y)]
    results += [x.clamp(-1, 1), x.clamp(max=y), x.clamp(2, 1), n.clamp(0.5, 1.5), x.addcmul(y, y)]
    results += [x < y, x >= 0.5, n > 0.5, x != y, ~(x == y) | (n < 0), x.bool(), n.float(), n / 2]
    results += [x * n, x * (n > 0), n * 0.5, x.double() + y, n.sum(), (n > 0).sum(), x.argmax(0)]
    results += [x.clamp(-9, 9).mean(), torch.stack([x, y], -1), x.clone().add_(y, alpha=2)]
    table, tame = torch.stack([x, y, x]), torch.stack([x, y]).nan_to_num().clamp(-9, 9)
    results += [table.index_select(0, n.abs() % 3), table.index_select(1, n.abs()[:2] % 5)]
    results += [
        torch.cat([table, table[:1]]),
        torch.cat([table.T, y[:, None]], -1),
        torch.cat([x, n]),
    ]
    results += [tame.sum(0), tame.mean(-1, keepdim=True), tame.sum((0, 1)), tame[0, 0].sum(0)]
    results += [tame @ tame.T, tame.T @ tame, tame[:, ::2] @ tame.T[:3], tame[:1].T @ tame[:1]]
    results += [y.addmm(tame.T, tame), y.addmm(tame.T, tame, beta=2), tame[None] @ tame.T[None]]
    results += [n.float().baddbmm(tame.T.expand(3, 5, 2), tame.expand(3, 2, 5).contiguous())]
    written = torch.zeros(5)
    results += [n.round(), written + x, torch.add(x, y, out=written)]
    results += [torch.zeros_like(table.T).T.view(-1)]
    return {str(index): result for index, result in enumerate(results)}


@pytest.fixture(scope="module")
def program():
    inputs = {"x": torch.zeros(5), "y": torch.zeros(5), "n": torch.zeros(5, dtype=torch.int64)}
    return Program(everything, nn.Identity(), inputs, Mode.REPLAY)


@settings(max_examples=60)
@given(st.lists(st.tuples(*[st.sampled_from(ODD)] * 2, st.integers(-9, 9)), min_size=5, max_size=5))
@pytest.mark.filterwarnings("error")
def test_a_replay_means_what_torch_means(program, rows):
    for tensor, column in zip(program.inputs.values(), zip(*rows, strict=True), strict=True):
        tensor.copy_(torch.tensor(column))
    program.run()
    assert program.mode == Mode.REPLAY
    torch.testing.assert_close(program.outputs, everything(program.inputs), equal_nan=True)


@pytest.mark.parametrize(
    ("activation", "mode"),
    [(nn.Tanh, Mode.REPLAY), (nn.SiLU, Mode.REPLAY), (nn.ReLU, Mode.COMPILE)],
)
def test_large_products_and_shared_memory_change_no_result(activation, mode, monkeypatch):
    monkeypatch.setattr(rewrites, "_HAS_WIDE_KERNELS", torch.backends.mkldnn.is_available())
    torch.manual_seed(0)
    layers = [nn.Linear(3, 96), activation(), nn.Linear(96, 96), activation(), nn.Linear(96, 2)]
    model = nn.Sequential(*layers)

    def gradients(inputs):
        hidden = model[:2](inputs["x"])
        scores = model[4](model[2:4](hidden) + hidden).log_softmax(-1)
        found = torch.autograd.grad(scores[:, 0].mean(), list(model.parameters()))
        return {"scores": scores, "gradient": torch.cat([x.flatten() for x in found])}

    program = Program(gradients, model, {"x": torch.zeros(1000, 3)}, mode)
    assert program.mode == mode
    for _ in range(2):
        program.inputs["x"].normal_()
        program.run()
        torch.testing.assert_close(program.outputs, gradients(program.inputs))


@pytest.mark.parametrize("tanh", [rational_tanh, rewrites._tanh])
def test_each_quick_tanh_is_within_rounding_and_within_one(tanh):
    values = torch.cat([torch.linspace(-12, 12, 200_001), torch.tensor([-torch.inf, 1e30, 0])])
    result = tanh(values)
    torch.testing.assert_close(result.double(), values.double().tanh(), atol=4e-7, rtol=0)
    assert result[-3:].tolist() == [-1, 1, 0] and result.abs().max() == 1
    assert tanh(values * torch.nan).isnan().all()
