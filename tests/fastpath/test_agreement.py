"""A fast mode gives eager mode's result, or is not used."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.classic_control import AcrobotEnv
from helpers import VECTOR, collect, make_batch, make_policy, result_of, same, sample, weights
from tensor_toys import TensorCounter
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from toys import Linear

from torchpolicy import UserError
from torchpolicy.envs.factory import EnvFactory
from torchpolicy.fastpath import Mode, Program, inductor, program
from torchpolicy.processes.children import Child

LEVEL = [0.0]


def by_item(env, state):
    return torch.full((len(state),), state.mean().item())


def by_sample(env, state):
    return state[:, 0] * int(env.dice.sample())


def by_count(env, state):
    env.stats["n"] += 1
    return state[:, 0] * env.stats["n"]


def by_assignment(env, state):
    reward, late = torch.zeros(len(state)), state[:, 0] > 1
    reward[late] = state[:, 0][late]
    return reward


def by_nonzero(env, state):
    return torch.zeros(len(state)).index_fill_(0, (state[:, 0] > 1).nonzero()[:, 0], 1.0)


def by_generator(env, state):
    return torch.rand(len(state), generator=env.generator)


def by_rounding(env, state):
    return state[:, 0].long().round_()


class Idiom(TensorCounter):
    def __init__(self, reward):
        super().__init__(length=5)
        self.reward, self.stats = reward, {"n": 0}
        self.dice, self.generator = gym.spaces.Discrete(6, seed=0), torch.Generator().manual_seed(0)

    def step(self, state, action, noise):
        state, _, terminated = super().step(state, action, noise)
        return state, self.reward(self, state), terminated


@pytest.mark.parametrize(
    "reward", [by_item, by_count, by_assignment, by_nonzero, by_rounding, by_sample, by_generator]
)
def test_a_tensor_env_that_is_traced_on_request_gives_eagers_rewards(reward):
    traced, eager = (
        collect(f"compile={choice}", env=lambda: Idiom(reward))[1].rollout._buffers["rewards"]
        for choice in ("auto", "false")
    )
    if reward in (by_sample, by_generator):  # the attempts to trace have drawn some numbers
        assert len(traced[:-1, 0].unique()) > 5
    else:
        assert traced.equal(eager) and len(eager.unique()) > 1


def test_a_users_tensor_env_sees_a_global_that_changes(train):
    def rising(env, state):
        LEVEL[0] += 1
        return state[:, 0] * LEVEL[0]

    runs = []
    for choice in ("auto", "false"):
        LEVEL[0] = 0
        runs.append(train("loss=a2c", f"compile={choice}", env=lambda: Idiom(rising)))
    assert result_of(runs[0])["eval_return_mean"] == result_of(runs[1])["eval_return_mean"]
    np.testing.assert_allclose(*(weights(run)["value_normalizer.mean"] for run in runs), rtol=1e-4)


def accumulates(x):
    total = torch.tensor(0.0)
    total += x.sum()
    return total


@pytest.mark.parametrize("mode", [Mode.REPLAY, Mode.COMPILE])
@pytest.mark.parametrize(
    "function",
    [lambda x: x[x > 0].sum(), lambda x: x * x.sum().item(), lambda x: x * x.tolist()[0]],
)
def test_idioms_in_the_packages_own_code_give_eagers_result(function, mode, monkeypatch):
    monkeypatch.setattr(inductor, "build", lambda *_: lambda: None)  # builds what does nothing
    x = torch.ones(3)
    bound = Program(lambda inputs: {"y": function(inputs["x"])}, nn.Identity(), {"x": x}, mode)
    for values in ([5.0, -2, -3], [1.0, 2, 3]):
        x.copy_(torch.tensor(values))
        bound.run()
        assert bound.outputs["y"].equal(function(x))


def test_a_new_tensor_is_new_on_every_run():
    inputs = {"x": torch.ones(3)}
    bound = Program(lambda x: {"y": accumulates(x["x"])}, nn.Identity(), inputs, Mode.REPLAY)
    assert [bound.run() or bound.outputs["y"].item() for _ in range(3)] == [3, 3, 3]
    assert bound.mode == Mode.REPLAY


def test_numpys_noise_is_not_frozen():
    rng = np.random.default_rng(0)

    def noisy(inputs):
        return {"y": inputs["x"] + torch.from_numpy(rng.random(1))}

    bound = Program(noisy, nn.Identity(), {"x": torch.ones(1)}, Mode.REPLAY)
    assert len({bound.run() or bound.outputs["y"].item() for _ in range(5)}) == 5


def test_a_late_difference_is_found():
    scale, x = [1.0], torch.ones(1)
    bound = Program(lambda i: {"y": i["x"] * scale[0]}, nn.Identity(), {"x": x}, Mode.REPLAY)
    for run in range(3 * program.LONGEST_UNCHECKED + 1):
        scale[0] = 1.0 if run < 2 * program.LONGEST_UNCHECKED else 2.0
        bound.run()
    assert (bound.mode, bound.outputs["y"].item()) == (Mode.EAGER, 2)


def test_a_tie_that_rounding_tips_is_no_difference(monkeypatch):
    def tipped(traced, outputs):
        return lambda: outputs[0].fill_(1)

    monkeypatch.setattr(inductor, "build", tipped)
    modes = []
    for values in ([1.0, 1.0], [1.0, 0.99]):
        inputs = {"x": torch.tensor(values)}
        bound = Program(lambda x: {"y": x["x"].argmax()}, nn.Identity(), inputs, Mode.COMPILE)
        bound.run()
        modes.append(bound.mode)
    assert modes == [Mode.COMPILE, Mode.EAGER]


def test_a_fast_mode_that_raises_gives_way(monkeypatch):
    monkeypatch.setattr(inductor, "build", lambda *_: lambda: 1 / 0)
    bound = Program(lambda x: {"y": x["x"] + 1}, nn.Identity(), {"x": torch.ones(1)}, Mode.COMPILE)
    bound.inputs["x"].fill_(4)
    bound.run()
    assert (bound.mode, bound.outputs["y"].item()) == (Mode.EAGER, 5)


class ByItem(Linear):
    def hidden(self, features):
        return features * features.mean().item()


class MaskedByHook(Linear):
    def build(self):
        self.body.weight.register_hook(torch.zeros_like)


@pytest.mark.parametrize("model", [ByItem, MaskedByHook])
def test_a_model_that_cannot_be_compiled_learns_as_in_eager_mode(model, monkeypatch):
    monkeypatch.setattr("toys.Mine", model, raising=False)
    policies = [make_policy("model._target_=toys.Mine", f"compile={x}") for x in ("true", "false")]
    first = policies[0].model.body.weight.clone()
    for seed in range(3):
        for policy in policies:
            policy.learn_on_batch(make_batch(policy, 8, seed=seed))
    assert same(*(policy.get_weights() for policy in policies))
    assert policies[0].model.body.weight.equal(first) == (model is MaskedByHook)


def test_changes_to_a_policy_take_effect_after_it_has_been_traced():
    policy, other = make_policy(), make_policy("seed=1")
    obs, batch = sample(VECTOR, 2), make_batch(policy, 8)
    for _ in range(110):
        policy.compute_actions(obs), policy.compute_gradients(batch)
    vector_to_parameters(parameters_to_vector(other.model.parameters()), policy.model.parameters())
    assert same(policy.compute_actions(obs)[2], other.compute_actions(obs)[2])
    policy.learn_on_batch(batch), other.learn_on_batch(batch)
    assert same(policy.get_weights(), other.get_weights())
    for _ in range(110):
        policy.compute_actions(obs)
    policy.model.actor.register_forward_hook(lambda module, inputs, output: output * 0 + 7)
    assert all((policy.compute_actions(obs)[2]["logits"] == 7).all() for _ in range(110))


def test_an_option_that_inductor_has_lost_leaves_the_traced_mode(monkeypatch):
    monkeypatch.setitem(inductor._OPTIONS, "renamed", True)
    bound = Program(lambda x: {"y": x["x"] + 1}, nn.Identity(), {"x": torch.ones(1)}, Mode.COMPILE)
    assert bound.mode == Mode.REPLAY


@pytest.mark.slow
def test_a_library_that_was_cut_short_is_rebuilt(tmp_path, monkeypatch):
    def build(cache):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))
        inputs = {"x": torch.ones(2)}
        bound = Program(lambda x: {"y": x["x"] + 1}, nn.Identity(), inputs, Mode.COMPILE)
        bound.run()
        assert (bound.mode, bound.outputs["y"].tolist()) == (Mode.COMPILE, [2, 2])
        (library,) = cache.rglob("*.so")
        return library

    whole = build(tmp_path / "first")
    (left := tmp_path / "second" / whole.stem).mkdir(parents=True)  # as a killed build leaves it
    (left / "half.so").write_bytes(b"\x7fELF")
    (left.parent / whole.name).write_bytes(whole.read_bytes()[:20_000])
    assert build(left.parent).stat().st_size > 20_000


def test_a_changed_env_is_not_replaced_by_its_tensor_version(train, monkeypatch):
    options = "loss=a2c", "env.id=Acrobot-v1", "eval.episodes=0"
    assert result_of(train(*options))["backend"] == "tensor"
    monkeypatch.setattr(AcrobotEnv, "AVAIL_TORQUE", [-10.0, 0.0, 10.0])
    assert result_of(train(*options))["backend"] == "sync"
    with pytest.raises(UserError, match="has been changed"):
        train(*options, "env.backend=tensor")


def test_a_changed_class_reaches_other_processes(monkeypatch):
    monkeypatch.setattr(AcrobotEnv, "AVAIL_TORQUE", [-10.0, 0.0, 10.0])
    factory = EnvFactory("Acrobot", lambda: gym.make("Acrobot-v1"))
    factory()
    child = Child("child", lambda connection: connection.send(factory().unwrapped.AVAIL_TORQUE))
    assert child.receive() == [-10, 0, 10]
    child.close(patience=5)


def test_envpool_refuses_an_env_that_was_registered_anew(train, monkeypatch):
    spec = gym.spec("FrozenLake-v1")
    monkeypatch.setattr(spec, "kwargs", spec.kwargs | {"is_slippery": False})
    with pytest.raises(UserError, match="no setting is_slippery"):
        train("loss=a2c", "env.id=FrozenLake-v1", "env.backend=envpool")


def test_only_a_users_loss_runs_eagerly():
    algorithm = collect("loss._target_=toys.value_only", "+loss.weight=1")[1]
    programs = algorithm.rollout._actor.program, algorithm.rollout._finish
    assert [x.mode for x in (*programs, algorithm)] == [Mode.REPLAY, Mode.REPLAY, Mode.EAGER]
