"""Ray starts only where nothing can be reached, and with a home that stops its cloud lookups."""

import pytest
from commands import command
from helpers import ROOT, result_of, scalars

import torchpolicy

SHORT = "eval.episodes=1", "eval.every=0", "compile=false"


@pytest.fixture
def train_offline(tmp_path):
    if command("-c", "", program=[ROOT / "tests/offline.py"], cwd=tmp_path)[0]:
        pytest.skip("network namespaces are not available")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    quiet |= {"HOME": str(tmp_path), "RAY_ADDRESS": ""}

    def train(*overrides):
        program = ROOT / "tests/offline.py", "-m", "torchpolicy"
        code, output = command("train", *SHORT, *overrides, program=program, cwd=tmp_path, **quiet)
        assert code == 0, output
        return output

    return train


def test_a_lost_worker_is_replaced_and_training_goes_on(train_offline, tmp_path):
    env = "env.id=toys:KilledOnce-v0", f"+env.kwargs.marker={tmp_path}/marker", "env.num_envs=2"
    # Ray starts again for the second job.
    twice = "-m", "seed=0,1", "total_steps=320", "rollout_length=16", "hydra.sweep.dir=s"
    output = train_offline("engine=ray", "workers=1", *env, *twice)
    result = result_of(run := tmp_path / "s/0_seed-0")
    assert result_of(tmp_path / "s/1_seed-1")["workers_replaced"] == 0
    assert "was lost at step 64, and is replaced" in output
    assert (result["env_steps"], result["updates"], result["workers_replaced"]) == (320, 10, 1)
    assert torchpolicy.load(run).network.normalizers["obs"].count == 320
    assert {value for _, value in scalars(run)["episode/return"]} == {3}
    assert (tmp_path / "marker").read_text() == str(tmp_path)  # the user's home, not Ray's


@pytest.mark.slow
def test_a_callback_reaches_the_actors_envs(train_offline, tmp_path):
    moves = "env.id=levels:Level-v0", "callbacks=[{_target_:levels.Curriculum}]", "eval.every=512"
    train_offline("engine=ray", "workers=1", *moves, "total_steps=1536", "hydra.run.dir=run")
    returns = [value for _, value in scalars(tmp_path / "run")["episode/return"]]
    assert (returns[0], returns[-1]) == (4, 12)


@pytest.mark.slow
def test_the_ray_launcher_runs_a_sweep(train_offline, tmp_path):
    sweep = "-m", "hydra/launcher=ray", "+hydra.launcher.ray.init.num_cpus=1", "hydra.sweep.dir=s"
    train_offline(*sweep, "loss=a2c", "seed=3,4", "total_steps=100", "env.id=toys:Counter-v0")
    for name in ("0_seed-3", "1_seed-4"):
        assert result_of(tmp_path / "s" / name)["eval_return_mean"] == 3
