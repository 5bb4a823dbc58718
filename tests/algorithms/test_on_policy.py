import multiprocessing
from contextlib import closing

import numpy as np
import pytest
import yaml
from helpers import configure, result_of, same, scalars
from toys import Counter

import torchpolicy
from torchpolicy import UserError
from torchpolicy.envs.source import EnvSource

TAGS = {"loss/total", "loss/policy", "loss/value", "loss/entropy", "grad/global_norm"}
TAGS |= {"model/var_norm", "schedule/lr", "schedule/entropy_coeff", "episode/return"}
TAGS |= {"episode/length", "eval/return", "time/steps_per_second", "value/explained_variance"}


@pytest.mark.parametrize(
    ("loss", "own_tags"),
    [("a3c", {"a3c/staleness"}), ("a2c", set()), ("ppo", {"policy/kl", "policy/clip_fraction"})],
)
def test_learns_and_fills_the_run_directory(train, loss, own_tags):
    hooks = "+hooks._target_=toys.Reporter"
    run = train(f"loss={loss}", "total_steps=30720", "eval.every=10240", hooks)
    result, logged = result_of(run), scalars(run)
    assert result["best_eval_return"] > 150  # chance gives about 20
    assert TAGS | own_tags | {"mine/answer"} <= set(logged)
    assert [step // 10240 for step, _ in logged["eval/return"]] == [1, 2, 3]
    assert logged["eval/return"][-1] == (result["env_steps"], result["eval_return_mean"])
    assert result["eval_env_steps"] == 2 * sum(value for _, value in logged["eval/length"])
    assert result["env_steps"] / result["wall_seconds"] < result["steps_per_second"]
    assert {"torch", "gymnasium"} < set(result["versions"])
    assert yaml.safe_load((run / ".hydra/config.yaml").read_text())["loss"]["algorithm"] == loss
    assert "Finished" in (run / "train.log").read_text()
    assert torchpolicy.load(run, "best").compute_actions(np.zeros((2, 4)))[0].shape == (2,)


def test_a_seed_repeats_its_run(train):
    weights = [torchpolicy.load(train("loss=ppo", f"seed={s}")).get_weights() for s in (1, 1, 2)]
    assert same(weights[0], weights[1])
    assert not same(weights[0], weights[2])


@pytest.mark.parametrize(("length", "size", "updates"), [(65, 64, 4), (2, 1, 4), (1, 64, 2)])
def test_awkward_minibatches_stay_finite(train, length, size, updates):
    sizes = f"rollout_length={length}", f"minibatch_size={size}", f"total_steps={length}"
    run = train("loss=ppo", "env.num_envs=1", "epochs=2", *sizes)
    assert all(np.isfinite(x).all() for x in torchpolicy.load(run).get_weights().values())
    assert result_of(run)["updates"] == updates


def test_the_kl_stop_ends_the_epochs(train):
    options = "loss=ppo", "optimizer.lr=0.01", "epochs=4", "rollout_length=256"
    options += ("loss.max_kl=null",)
    free, stopped = (result_of(train(*options, f"loss.target_kl={kl}")) for kl in (100, 1e-6))
    assert (free["updates"], stopped["updates"]) == (32, 1)


def test_schedules_reach_the_traced_update(train):
    options = "loss=a2c", "rollout_length=5", "env.num_envs=2", "log_every=10"
    schedule = "schedule=piecewise", "schedule.factors=[[0,1],[100,0]]"
    short, long = (train(*options, *schedule, f"total_steps={steps}") for steps in (100, 300))
    first, second = (torchpolicy.load(run).updater.flat for run in (short, long))
    assert first.equal(second)

    logged = scalars(train(*options, "loss.value_coeff=[[0,1],[100,0]]", "loss.entropy_coeff=0"))
    total, policy, value = (dict(logged[f"loss/{name}"]) for name in ("total", "policy", "value"))
    assert total[10] == pytest.approx(policy[10] + value[10], abs=1e-5)
    assert total[60] == pytest.approx(policy[60] + 0.5 * value[60], abs=1e-5)
    assert total[200] == pytest.approx(policy[200], abs=1e-5)


@pytest.mark.parametrize("num_envs", [2, 4, 8])
def test_evaluation_does_not_favour_short_episodes(train, num_envs):
    lengths = iter([1, 9] * 20)
    options = "loss=a2c", f"env.num_envs={num_envs}", "eval.episodes=10"
    result = result_of(train(*options, env=lambda: Counter(next(lengths))))
    assert (result["eval_return_mean"], result["eval_env_steps"]) == (5, 50)


def test_evaluation_cuts_an_endless_episode(train):
    run = train("loss=a2c", "eval.max_steps=20", env=lambda: Counter(terminates=False))
    assert result_of(run)["eval_return_mean"] == 20


def test_subprocess_envs_train_as_in_process_ones_do(train):
    options = "loss=a2c", "env.num_envs=3", "env.id=Pendulum-v1", "total_steps=750"
    options += ("eval.episodes=4",)  # so that some envs rest while others play
    runs = (
        train(*options, "env.backend=sync"),
        train(*options, "env.backend=async", "env.processes=2"),
    )
    assert same(*(torchpolicy.load(run).get_weights() for run in runs))
    assert len({result_of(run)["eval_return_mean"] for run in runs}) == 1


@pytest.mark.parametrize(
    ("overrides", "processes"),
    [([], 2), (["env.processes=3"], 3), (["env.id=toys:Counter-v0"], 4)],
)
def test_only_gymnasiums_envs_share_a_process_unless_asked(monkeypatch, overrides, processes):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    before = len(multiprocessing.active_children())
    source = EnvSource(configure("env.backend=async", *overrides).env)
    with closing(source.open(4, lambda row: row)):
        assert len(multiprocessing.active_children()) - before == processes


def test_a_run_is_never_overwritten(train):
    run = train("loss=a2c")
    files = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    with pytest.raises(UserError, match="already holds a run"):
        train("loss=ppo", f"hydra.run.dir={run}")
    assert all(file.read_bytes() == content for file, content in files.items())


def test_runs_started_together_get_their_own_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hydra.core.utils.datetime", FrozenClock)
    runs = {torchpolicy.train(["loss=a2c", "total_steps=1", "compile=false"]) for _ in range(2)}
    assert len(runs) == 2
    assert all(run.is_relative_to(tmp_path / "outputs/frozen") for run in runs)


class FrozenClock:
    now = classmethod(lambda cls: cls())

    def strftime(self, pattern):
        return "frozen"
