import numpy as np
import on_two_ranks
import pytest
from commands import command
from helpers import ROOT, collect, result_of, same, scalars

import torchpolicy

pytestmark = pytest.mark.xdist_group("torchrun")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    (folder / "streams").mkdir()
    obs = np.random.default_rng(0).normal(size=(300, 3))
    np.savez(folder / "demos.npz", obs=obs, acts=obs[:, 0] > 0, dones=np.arange(300) % 20 == 19)
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    torchrun += ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    script = ROOT / "tests/on_two_ranks.py"
    code, output = command(script, program=torchrun, cwd=folder, GLOO_SOCKET_IFNAME="lo")
    assert code == 1, output  # the last case kills a rank
    assert (folder / "marker").exists(), output
    return folder


def weights(folder, name):
    """Of both ranks, which must agree."""
    first, second = (dict(np.load(folder / f"{name}.{rank}.npz")) for rank in (0, 1))
    assert same(first, second)
    return first


def errors(folder, name):
    return [(folder / f"{name}.{rank}.txt").read_text() for rank in (0, 1)]


def assert_close(first, second):
    for name, array in first.items():
        np.testing.assert_allclose(array, second[name], atol=1e-6, rtol=1e-5, err_msg=name)


def test_two_ranks_on_half_a_batch_each_give_the_update_of_one_on_all(folder):
    policy, algorithm, _ = collect(*on_two_ranks.ONE_UPDATE)
    before = policy.get_weights()
    algorithm.minibatches.learn(0)
    assert not same(before, policy.get_weights())
    assert_close(weights(folder, "halves"), policy.get_weights())


@pytest.mark.parametrize(
    ("name", "model"), [("bc", []), ("gru", ["model=gru", "model.sequence_length=8"])]
)
def test_a_clone_does_not_depend_on_the_number_of_ranks(folder, train, monkeypatch, name, model):
    monkeypatch.chdir(folder)
    alone = train(*on_two_ranks.BC, *model, "compile=false")
    assert_close(weights(folder, name), torchpolicy.load(alone, "latest").get_weights())
    assert result_of(folder / name)["samples"] == result_of(alone)["samples"]


def test_a_callback_reaches_every_ranks_envs_and_all_stop_early(folder):
    weights(folder, "curriculum")
    assert scalars(folder / "curriculum")["episode/return"][-1] == (400, 12)


def test_gradients_are_averaged_and_then_clipped(folder):
    assert weights(folder, "clip")["model.critic.bias"] == pytest.approx([-1])
    logged = scalars(folder / "clip")
    assert logged["grad/global_norm"] == [(100, pytest.approx(4.5))]
    assert logged["time/allreduce_latency"][0][1] > 0


def test_ranks_stay_equal_or_stop_together(folder):
    assert weights(folder, "head")["model.norm.num_batches_tracked"] == 1
    assert all("not finite" in error for error in errors(folder, "nan"))
    assert all("cannot run under torchrun" in error for error in errors(folder, "a3c"))
    assert all("rank 1 has another config" in error for error in errors(folder, "unequal"))


def test_the_normalizer_and_the_statistics_cover_every_rank(folder):
    streams = [np.loadtxt(file)[:, 0] for file in (folder / "streams").iterdir()]
    seen, merged = np.concatenate(streams), weights(folder, "moments")
    assert len({stream[0] for stream in streams}) == 4
    assert merged["preprocessors.0.normalizer.count"] == len(seen) == 1000
    assert merged["preprocessors.0.normalizer.mean"] == pytest.approx([seen.mean()], rel=1e-12)
    assert merged["preprocessors.0.normalizer.var"] == pytest.approx([seen.var()], rel=1e-9)
    assert result_of(folder / "moments")["env_steps"] == 1000
    assert len(list((folder / "moments").glob("events*"))) == 1


def test_a_signal_to_one_rank_stops_all_and_resuming_is_exact(folder):
    assert all("Interrupted" in error for error in errors(folder, "stopped"))
    assert same(weights(folder, "stopped"), weights(folder, "whole"))


def test_a_killed_rank_costs_no_update_and_one_process_can_resume(folder, monkeypatch):
    monkeypatch.chdir(folder)  # where the env finds that it has killed once
    run = folder / "killed"
    assert torchpolicy.load(run).network.normalizers["obs"].count == 100
    assert result_of(run)["status"] == "failed"
    for each in (run, folder / "whole"):
        torchpolicy.train([f"resume={each}", "total_steps=600"])
        assert (result_of(each)["env_steps"], result_of(each)["ranks"]) == (600, 1)
