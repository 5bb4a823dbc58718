"""These use a GPU if there is one, and otherwise check every transfer against a pretend one."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import configure, make_batch, make_policy, result_of
from pretend_gpu import PretendGpu
from torch.fx.experimental.proxy_tensor import make_fx
from toys import Camera, Masked, Strict

import torchpolicy
from torchpolicy import TorchPolicy, UserError
from torchpolicy.algorithms.a3c.shared_memory import SharedMemoryServer, share
from torchpolicy.algorithms.a3c.worker import Worker
from torchpolicy.algorithms.base import Setup
from torchpolicy.envs.source import EnvSource
from torchpolicy.spaces.leaves import Spaces
from torchpolicy.spaces.states import States

HYBRID = spaces.Dict(a=spaces.Box(-1, 1, (2,)), b=spaces.MultiDiscrete([2, 3]))
DYNA = "loss=dyna total_steps=40 dynamics.every=20 dynamics.updates=2 imagination.iterations=1 "
DYNA += "imagination.num_envs=4 exploration=epsilon_greedy"


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        yield
        return
    for name, value in {"is_available": True, "device_count": 1, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)
    # With a CUDA build, an optimizer would ask the real GPU whether it is capturing a graph.
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    with PretendGpu():
        yield


def test_mixing_devices_is_noticed(gpu):
    there = torch.ones(2).to("cuda")
    for mistake in (lambda: there * 2 + torch.ones(2), there.numpy):
        with pytest.raises((AssertionError, RuntimeError, TypeError)):
            mistake()


def assert_close(first, second):
    ours, theirs = (torchpolicy.load(run, "latest").get_weights() for run in (first, second))
    for name, array in ours.items():
        np.testing.assert_allclose(array, theirs[name], atol=1e-3, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("overrides", "env"),
    [
        ("loss=a2c model=lstm model.prev_action=true", lambda: Masked("info")),
        ("loss=ppo rollout_length=13 epochs=1", lambda: Strict(HYBRID, HYBRID)),
        ("loss=ppo rollout_length=8 minibatch_size=32 model=gru env.backend=tensor", None),
        (DYNA, lambda: Strict(HYBRID, HYBRID)),
        (f"{DYNA} loss.predict_reward=false loss.reward_function=toys.doubled", Strict),
        ("loss=dqn total_steps=40 minibatch_size=8", lambda: Masked("info")),
        ("loss=sac total_steps=10 minibatch_size=8", lambda: Strict(HYBRID, HYBRID["a"], np.sum)),
    ],
    ids=["a2c", "ppo", "tensor", "dyna", "dyna with a function", "dqn", "sac"],
)
def test_training_on_the_gpu_matches_the_cpu_and_checkpoints_move(gpu, train, overrides, env):
    options = *overrides.split(), "compile=false"
    runs = [train(*options, f"device={device}", env=env) for device in ("cuda", "cpu")]
    assert [result_of(run)["device"] for run in runs] == ["cuda:0", "cpu"]
    assert_close(*runs)
    longer = f"total_steps={result_of(runs[0])['env_steps'] + 1}"
    for run, other in zip(runs, ("cpu", "cuda"), strict=True):
        torchpolicy.train([f"resume={run}", longer, f"device={other}"], env)
    assert_close(*runs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_graphs_train_as_eager_mode_does(train):
    options = "loss=ppo", "env.backend=tensor", "device=cuda", "total_steps=2048", "epochs=2"
    runs = [train(*options, f"compile={choice}") for choice in ("auto", "false")]
    assert [result_of(run)["update_mode"] for run in runs] == ["traced", "eager"]
    assert_close(*runs)


@pytest.mark.parametrize(
    ("env", "mean", "std"), [("CartPole-v1", np.euler_gamma, np.pi / 6**0.5), ("Pendulum-v1", 0, 1)]
)
def test_a_large_rollout_draws_new_numbers_on_the_gpu(gpu, env, mean, std):
    sizes = "env.num_envs=4096", "rollout_length=8", "minibatch_size=10000", "epochs=1"
    config = configure("loss=ppo", f"env.id={env}", "env.backend=tensor", "compile=false", *sizes)
    source = EnvSource(config.env)
    policy = TorchPolicy(source.open(1, lambda row: 0).spaces, config).to("cuda")
    algorithm, draws = config.algorithm(Setup(policy, source, policy.modes)), []
    for _ in range(3):
        algorithm.advance()
        order = torch.cat(algorithm.minibatches._rows)
        drawn = [algorithm.rollout._buffers[name][:-1] for name in ("noise", "env_start")]
        draws.append([x.cpu().numpy().copy() for x in (*drawn, order)])
    for noise, starts, order in draws:
        assert (noise.mean(), noise.std()) == pytest.approx((mean, std), abs=0.03)
        low, high = np.array(algorithm.rollout.env.simulator.env.first_states)
        shares = (starts - low) / (high - low)
        assert (shares.mean(), shares.var()) == pytest.approx((1 / 2, 1 / 12), abs=0.02)
        assert (starts[0] != starts[1]).mean() > 0.99
        assert len(np.unique(starts[-1], axis=0)) == 4096  # for episodes that all end at once
        assert sorted(order) == [*range(32_768)]
    assert all((x != y).mean() > 0.99 for x, y in zip(*draws[1:], strict=True))


def test_a_large_rollout_on_the_gpu_resumes_with_the_same_draws(gpu, train, monkeypatch):
    monkeypatch.setattr("torchpolicy.devices.MOST_ROWS_DRAWN_ON_HOST", 64)
    options = "loss=ppo", "env.num_envs=32", "rollout_length=8", "minibatch_size=100", "epochs=1"
    options += "device=cuda", "compile=false", "schedule=constant", "optimizer.lr=0.01"
    whole, stopped = (train(*options, f"total_steps={steps}") for steps in (1024, 512))
    assert_close(torchpolicy.train([f"resume={stopped}", "total_steps=1024"]), whole)


@pytest.mark.parametrize("model", ["auto", "gru"])
def test_cloning_and_fine_tuning_on_the_gpu(gpu, train, save, model):
    obs = np.random.default_rng(0).normal(size=(200, 4))
    source = save(obs=obs, acts=obs[:, 0] > 0, dones=np.arange(200) % 20 == 19)
    options = "loss=bc", source, f"model={model}", "env.id=CartPole-v1", "compile=false"
    runs = [train(*options, f"device={device}") for device in ("cuda", "cpu")]
    assert_close(*runs)
    tuned = train("loss=a2c", f"init_from={runs[0]}", "device=cuda", "fine_tune.trial_episodes=1")
    assert result_of(tuned)["updates"] == 2


def test_an_a3c_worker_on_the_gpu_shares_weights_with_the_cpu(gpu):
    config = configure("env.num_envs=2", "compile=false")
    source = EnvSource(config.env)
    central = TorchPolicy(source.open(1, lambda row: 0).spaces, config)
    shared, before = share(central, 0), central.updater.flat.clone()
    worker = Worker(central.state(), {}, source, central.modes, 1, torch.device("cuda", 0), 0, 0)
    SharedMemoryServer(shared, worker).push(worker.gradient(0, 0))
    assert worker.policy.updater.flat.cpu().equal(central.updater.flat)
    assert not central.updater.flat.equal(before)


def test_a_policy_that_is_moved_learns_and_acts_the_same(gpu):
    policies = [make_policy(), make_policy()]
    batch = make_batch(policies[0], 8)
    for device, policy in zip(("cuda", "cpu"), policies, strict=True):
        policy.learn_on_batch(batch)
        policy.to(device).learn_on_batch(batch)
    logits = [policy.compute_actions(batch["obs"])[2]["logits"] for policy in policies]
    np.testing.assert_allclose(*logits, atol=1e-5)


def test_auto_takes_the_gpu_only_where_it_pays(gpu, train):
    runs = [train("loss=a2c", "total_steps=1", "compile=false", env=x) for x in (Camera, Strict)]
    assert [result_of(run)["device"] for run in runs] == ["cuda:0", "cpu"]
    with pytest.raises(UserError, match="device=cuda:99 needs more than the"):
        train("loss=a2c", "device=cuda:99")


def test_many_updates_work_on_the_gpu(gpu):
    policy = make_policy("optimizer.lr=3e-4").to("cuda")
    batch = make_batch(policy, 4)
    losses = [policy.learn_on_batch(batch)["loss/value"] for _ in range(103)]
    assert losses[-1] < losses[-2] < losses[0]


def test_auto_falls_back_for_code_that_needs_the_cpu(gpu, train, monkeypatch):
    def loss(output, batch):
        return output.value.mean() * float(batch["returns"].numpy().mean()), {}

    monkeypatch.setattr("toys.on_the_cpu", loss, raising=False)
    run = train("loss=a2c", "total_steps=1", "loss._target_=toys.on_the_cpu", env=Camera)
    assert result_of(run)["device"] == "cpu"


def test_auto_skips_a_gpu_that_torch_has_no_kernels_for(train, monkeypatch):
    def ones(*shape, device=None, ones=torch.ones, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available")
        return ones(*shape, device=device, **options)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)
    run = train("loss=a2c", "total_steps=1", "compile=false", env=Camera)
    assert result_of(run)["device"] == "cpu"


@pytest.mark.parametrize("optimizer", ["Adam", "NAdam"])
def test_a_cpu_run_never_starts_cuda(train, monkeypatch, optimizer):
    def refuse(*arguments, **options):
        raise AssertionError("CUDA was started")

    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", refuse)
    monkeypatch.setattr(torch.cuda, "_lazy_init", refuse)
    run = train("loss=a2c", f"optimizer._target_=torch.optim.{optimizer}")
    assert result_of(run)["updates"] == 2


def test_asking_for_a_gpu_that_is_not_there_is_an_error(train, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match=r"needs a GPU, but .*\nUse device=cpu"):
        train("device=cuda")


@pytest.mark.parametrize("space", [spaces.Box(-1, 1, (2,)), spaces.Discrete(2)])
def test_a_state_of_one_kind_can_be_traced_as_it_is_for_a_gpu(space):
    states = States(Spaces(space, spaces.Discrete(2)))
    parts = torch.ones(3, states.size), torch.ones(3, states.num_logits)
    decode = make_fx(lambda *x: states.decode(*x, {}), None, "fake", _allow_non_fake_inputs=True)
    torch.testing.assert_close(decode(*parts)(*parts), states.decode(*parts, {}))
