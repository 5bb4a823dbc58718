import shlex

import numpy as np
import psutil
import pytest
import yaml
from commands import command, start
from helpers import result_of, same, wait_until

import torchpolicy
from torchpolicy import UserError
from torchpolicy.config.job_names import job_name
from torchpolicy.reports.report import report

SHORT = "total_steps=200", "eval.episodes=1", "eval.every=0", "compile=false"


def test_a_job_is_named_by_what_varies():
    overrides = ["loss=ppo", "+a.b=0.000123456789", "env.id=ALE/Pong-v5", "h=[64,64]", "seed=1"]
    name = job_name(["a.b", "env.id", "h"], 7, overrides)
    assert name == "7_a.b-0.000123_env.id-ALE-Pong-v5_h-64-64"


def test_a_sweep_outlives_failures_and_its_jobs_are_ordinary_runs(tmp_path, train, capsys):
    envs = "env.id=NoSuch-v0,CartPole-v1,toys:Faulty-v0,Acrobot-v1"
    where = "hydra.sweep.dir='my sweep, a=1'"
    code, output = command("train", "-m", "loss=a2c", envs, *SHORT, where, cwd=tmp_path)
    jobs = sorted((tmp_path / "my sweep, a=1").glob("?_*"))
    assert (code, jobs[1].name) == (1, "1_env.id-CartPole-v1")
    assert all("Traceback" in (jobs[number] / "train.log").read_text() for number in (0, 2))
    alone = train("loss=a2c", "env.id=Acrobot-v1", *SHORT)
    assert same(torchpolicy.load(jobs[3]).get_weights(), torchpolicy.load(alone).get_weights())

    printed = next(line for line in output.splitlines() if "resume=" in line)
    assert command(*shlex.split(printed)[1:], cwd=tmp_path)[0] == 0
    assert result_of(jobs[1])["env_steps"] >= 400

    report(jobs[0].parent, None)
    printed = capsys.readouterr().out
    assert "Left out: 2 of 4 runs" in printed
    assert "env.id=NoSuch-v0 is not a registered env" in printed
    assert len(list(jobs[0].parent.glob("report/curves-*.png"))) == 2


@pytest.mark.slow
def test_joblib_jobs_start_workers_honour_threads_and_save_when_stopped(tmp_path):
    (folder := tmp_path / "streams").mkdir()
    sweep = "-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2", "seed=0,1,2", "threads=3"
    env = "env.id=toys:Recorder-v0", f"+env.kwargs.folder={folder}", "env.num_envs=1"
    endless = *SHORT, "total_steps=1e9", "hydra.sweep.dir=sweep"
    process = start("train", *sweep, *env, *endless, cwd=tmp_path)
    try:
        wait_until(lambda: len(list(folder.iterdir())) == 4)  # each job's two workers are stepping
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        output = process.communicate(timeout=60)[0]
    finally:
        process.kill()
    assert process.returncode == 143, output
    psutil.wait_procs(children, timeout=3)
    assert all(not child.is_running() or child.status() == "zombie" for child in children)
    results = [result_of(file.parent) for file in tmp_path.glob("sweep/*/train.log")]
    assert [(x["status"], x["env_steps"] > 0) for x in results] == [("interrupted", True)] * 2
    assert {row[2] for file in folder.iterdir() for row in np.loadtxt(file, ndmin=2)} == {3}


def test_submitit_jobs_keep_to_their_share_of_the_cores(tmp_path):
    sweep = "-m", "hydra/launcher=submitit_local", "seed=choice(5)", "hydra.sweep.dir=sweep"
    images = "loss=a2c", "env.id=toys:Camera-v0"
    code, output = command("train", *sweep, *images, *SHORT, cwd=tmp_path)
    assert code == 0, output
    assert result_of(tmp_path / "sweep/0_seed-5")["threads"] == 1


def test_optuna_maximises_the_return_and_outlives_a_failed_trial(tmp_path):
    sweep = "-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_jobs=1"
    env = "loss=a2c", "env.id=toys:Counter-v0", "+env.kwargs.length=2,5", "optimizer.lr=-1,1"
    env += ("hydra.sweeper.n_trials=6",)
    code, output = command("train", *sweep, *env, *SHORT, "hydra.sweep.dir=sweep", cwd=tmp_path)
    assert code == 0, output
    failed = output.count("Failed experiment")
    assert failed and output.splitlines()[-1].startswith(f"{failed} of 6 trials failed")
    assert "Evaluation return: 2.00" in output
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert best["best_params"] == {"+env.kwargs.length": 5, "optimizer.lr": 1}
    assert best["best_value"] == 5


def test_a_sweep_is_not_run_as_one_job(train):
    with pytest.raises(UserError, match="describe a sweep"):
        train("experiment=sweep_losses")
