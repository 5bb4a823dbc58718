"""No signal, error or hang costs a run its work."""

import os
import signal
import tracemalloc
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from commands import command, impatient, start
from gymnasium import spaces
from helpers import result_of, same, scalars, wait_until, weights
from toys import Coin, Counter

import torchpolicy
from torchpolicy import UserError, devices
from torchpolicy.algorithms.a3c import local_engine
from torchpolicy.envs import journal
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.experience.evaluation import Evaluator
from torchpolicy.policy.learner import Learner
from torchpolicy.policy.updater import Updater
from torchpolicy.processes import signals
from torchpolicy.runs import checkpoints
from torchpolicy.spaces import normalizer

RUNS = {
    "a2c": "loss=a2c env.num_envs=2 rollout_length=10 total_steps=120",
    "ppo": "loss=ppo env.num_envs=2 rollout_length=10 minibatch_size=10 epochs=2 total_steps=120",
    "bc": "loss=bc env.id=CartPole-v1 minibatch_size=20 epochs=3 model._target_=toys.Regularized",
    "dyna": "loss=dyna total_steps=120 dynamics.every=20 dynamics.updates=2 minibatch_size=32 "
    "imagination.iterations=2 imagination.num_envs=4 epochs=1 dynamics.hidden=[8]",
}
# Where a signal lands: in which call of which function. Cloning collects by drawing a minibatch.
PHASES = {
    "collecting": (SyncEnvs, "_step", 7),
    "learning": (Updater, "apply", 4),
    "evaluating": (Evaluator, "_play", 1),
    "saving": (checkpoints, "write", 3),
}


def signal_in(monkeypatch, owner, name, call, number=signal.SIGTERM):
    original, calls = getattr(owner, name), []

    def signalling(*arguments):
        is_imagined = owner is Evaluator and arguments[0]._env.backend == "tensor"
        calls.extend([None] * (not is_imagined))
        if len(calls) == call and not is_imagined:
            signal.raise_signal(number)
        return original(*arguments)

    monkeypatch.setattr(owner, name, signalling)


@pytest.mark.parametrize("loss", RUNS)
def test_a_signal_in_any_phase_leaves_a_bit_identical_resume(train, save, tmp_path, loss):
    options = [*RUNS[loss].split(), "eval.every=40", "checkpoint.every=40", "eval.max_steps=20"]
    phases = dict(PHASES)
    if loss == "bc":
        obs = np.random.default_rng(0).normal(size=(100, 4))
        options.append(save(obs=obs, acts=obs[:, 0] > 0, dones=np.arange(100) % 10 == 9))
        phases["collecting"] = Learner, "gradient", 2
    whole = train(*options)
    for index, (phase, where) in enumerate(phases.items()):
        run = tmp_path / phase
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            signal_in(patch, *where, number=(signal.SIGINT, signal.SIGTERM)[index % 2])
            train(*options, f"hydra.run.dir={run}")
        assert result_of(run)["updates"] < result_of(whole)["updates"], phase
        torchpolicy.train([f"resume={run}"])
        assert same(weights(run), weights(whole)), phase
        assert scalars(run)["eval/return"] == scalars(whole)["eval/return"], phase
        assert "not exact" not in (run / "train.log").read_text(), phase


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR2])
def test_other_signals_save_and_are_then_passed_on(train, tmp_path, monkeypatch, number):
    seen, run = [], tmp_path / "run0"
    before = signal.signal(number, lambda *_: seen.append(result_of(run)["env_steps"]))
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            signal_in(patch, SyncEnvs, "_step", 13, number)
            train(*RUNS["dyna"].split())
        signal.signal(number, signal.SIG_IGN)  # as under nohup
        signal_in(monkeypatch, SyncEnvs, "_step", 13, number)
        ignored = train(*RUNS["a2c"].split())
    finally:
        signal.signal(number, before)
    assert seen == [13] and result_of(ignored)["status"] == "finished"


def test_a_requeued_job_resumes(tmp_path):
    job = "train", "loss=a2c", "total_steps=20000", "log_every=500", "hydra.run.dir=run"
    job += "env.id=toys:Coin-v0", "compile=false"
    process, run = start(*job, cwd=tmp_path), tmp_path / "run"
    wait_until(lambda: sum(file.stat().st_size for file in run.glob("events*")) > 500)
    os.killpg(process.pid, signal.SIGUSR2)
    assert "Stopped and saved" in process.communicate(timeout=60)[0]
    code, output = command(*job, cwd=tmp_path, SLURM_RESTART_COUNT="1")
    assert code == 0 and "Resuming a2c" in output and "not exact" not in output


def test_state_that_outlasts_a_reset_is_named(train, monkeypatch):
    class Curriculum(Counter):
        def __init__(self):
            super().__init__()
            self.simulator = SimpleNamespace(age=0, step=print)

        def step(self, action):
            self.simulator.age += 1
            return super().step(action)

    monkeypatch.setattr(journal, "SPAN", 30)
    run = train(*RUNS["ppo"].split(), env=Curriculum)
    torchpolicy.train([f"resume={run}", "total_steps=200"], env=Curriculum)
    assert "not exact: Curriculum.simulator" in (run / "train.log").read_text()


@pytest.mark.parametrize("loss", ["a2c", "ppo"])
def test_an_error_in_the_env_keeps_every_update(train, tmp_path, loss):
    env = "env.id=toys:Faulty-v0", "+env.kwargs.fault=raise", "+env.kwargs.at=200"
    with pytest.raises(ZeroDivisionError):
        train(f"loss={loss}", "rollout_length=16", "total_steps=1e5", *env)
    run = tmp_path / "run0"
    assert (result_of(run)["status"], result_of(run)["env_steps"]) == ("failed", 1536)
    assert torchpolicy.load(run).network.normalizers["obs"].count == 1536
    torchpolicy.train([f"resume={run}", "total_steps=2048"])
    assert "not exact" in (run / "train.log").read_text()


@pytest.mark.parametrize("loss", ["a3c", "a2c"])
def test_divergence_leaves_the_good_checkpoint(train, loss):
    run = train(f"loss={loss}", "optimizer=sgd", "compile=false")
    good = weights(run)
    with pytest.raises(UserError, match=r"Lower optimizer\.lr"):
        torchpolicy.train([f"resume={run}", "optimizer.lr=30", "grad_clip=null", "total_steps=1e6"])
    assert same(weights(run), good) and result_of(run)["status"] == "failed"


def test_a_folder_with_only_a_best_checkpoint_is_refused(train):
    run = train("loss=a2c")
    checkpoints.path_in(run, "latest").unlink()
    best = checkpoints.path_in(run, "best").read_bytes()
    with pytest.raises(UserError, match="already holds"):
        train("loss=a2c", "seed=1", f"hydra.run.dir={run}")
    assert checkpoints.path_in(run, "best").read_bytes() == best


def hanging(tmp_path, how):
    return "env.id=toys:Hanging-v0", f"+env.kwargs={{marker:'{tmp_path}/hangs',how:{how}}}"


@pytest.mark.parametrize(("how", "backend"), [("python", "sync"), ("c", "sync"), ("gil", "async")])
def test_a_signal_saves_a_run_whose_env_hangs(tmp_path, how, backend):
    options = "loss=ppo", "env.num_envs=2", "epochs=1", f"env.backend={backend}", "compile=false"
    arguments = "train", *options, *hanging(tmp_path, how), "hydra.run.dir=run"
    process = start(*arguments, cwd=tmp_path, before=impatient)
    try:
        wait_until((tmp_path / "hangs").exists)
        process.terminate()
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert process.returncode == 143, output
    assert "Hanging-v0 (env " in output and "Stopped and saved after 512 steps" in output
    assert torchpolicy.load(tmp_path / "run").network.normalizers["obs"].count == 512


def test_a3c_names_an_env_that_hangs_and_finishes(train, tmp_path, monkeypatch):
    monkeypatch.setattr(local_engine, "SECONDS_TO_WARN", 1)
    options = "loss=a3c", "env.num_envs=1", "total_steps=3000", "compile=false"
    run = train(*options, *hanging(tmp_path, "gil"))
    assert result_of(run)["status"] == "finished"
    assert "not finished a rollout of toys:Hanging-v0" in (run / "train.log").read_text()


def test_an_env_that_is_only_slow_is_named_and_waited_for(train, monkeypatch):
    class Slow(Counter):
        calls = 0

        def step(self, action):
            Slow.calls += 1
            wait_until(lambda: Slow.calls != 5 or "(env 0) has not answered" in log.read_text())
            return super().step(action)

    monkeypatch.setattr(signals, "SECONDS_TO_WARN", 0.1)
    log = train(*RUNS["a2c"].split()).parent / "run1/train.log"
    assert result_of(train(*RUNS["a2c"].split(), env=Slow))["status"] == "finished"


@pytest.mark.parametrize("sweep", [False, True])
def test_no_process_outlives_a_kill(tmp_path, sweep):
    options = "loss=a2c", "total_steps=1e9", "compile=false", "env.num_envs=1"
    if sweep:
        options += "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1"
        options += "hydra.sweep.dir=sweep", "env.id=toys:Coin-v0"
    else:
        options += "env.backend=async", *hanging(tmp_path, "gil")
    process = start("train", *options, cwd=tmp_path)
    try:
        marks, count = ("sweep/*/checkpoints/latest*", 2) if sweep else ("hangs", 1)
        wait_until(lambda: len(list(tmp_path.glob(marks))) == count)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        wait_until(lambda: all(not x.is_running() or x.status() == "zombie" for x in children), 30)
    finally:
        if process.returncode is None or psutil.pid_exists(children[-1].pid):
            os.killpg(process.pid, signal.SIGKILL)
    saved = [result_of(run)["status"] for run in tmp_path.glob("sweep/?_*")]
    assert saved == ["interrupted"] * 2 * sweep


def test_wide_observations_are_widened_a_part_at_a_time(monkeypatch):
    rows, sizes = torch.randn(128, 50_000), []
    moments = normalizer._moments
    monkeypatch.setattr(normalizer, "_moments", lambda x: sizes.append(x.numel()) or moments(x))
    torch.testing.assert_close(normalizer.Normalizer(50_000).measure(rows), moments(rows))
    assert max(sizes) <= normalizer.CHUNK + 128


def test_saving_copies_no_array(tmp_path):
    array = np.zeros(2**22)
    tracemalloc.start()
    checkpoints.write(tmp_path / "checkpoint", {"rollout": array})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 4


@pytest.mark.parametrize(
    ("override", "key"),
    [(f"model.hidden={[16384] * 5000}", "model.hidden"), ("rollout_length=1e12", "rollout_length")],
    ids=["network", "rollout"],
)
def test_what_cannot_fit_in_memory_is_refused_at_once(train, override, key):
    with pytest.raises(UserError, match=rf"(?s)GiB of memory.*Lower {key}"):
        train("loss=ppo", override, env=partial(Coin, spaces.Box(0, 1, (2,))))


def test_several_threads_come_with_the_idle_team_that_stops_them_spinning():
    devices._stop_spinning.cache_clear()
    before = psutil.Process().num_threads()
    devices.use_threads(2)
    devices.use_threads(1)
    assert psutil.Process().num_threads() - before >= os.cpu_count() + 1
