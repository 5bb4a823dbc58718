"""What commit 8efda53 wrote, through write.py, must open in every later one."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import result_of

import torchpolicy
from torchpolicy.data.minari_format import read_minari
from torchpolicy.runs import checkpoints

HERE = Path(__file__).parent
RUNS = "a3c", "a2c", "ppo", "bc", "dyna", "image"


@pytest.fixture
def released(tmp_path, monkeypatch):
    folder = shutil.copytree(HERE / "format_1", tmp_path / "released")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder / "datasets"))
    return folder


@pytest.mark.parametrize("name", RUNS)
def test_a_run_acts_the_same(released, name):
    expected = np.load(released / name / "expected.npz")
    actions, _, extra = torchpolicy.load(released / name).compute_actions(expected["obs"])
    actual = extra | {"actions": actions}
    if name == "dyna":
        dynamics = torchpolicy.load_dynamics(released / name)
        actual["next_obs"] = dynamics.predict(expected["obs"], actions).next_obs
    for key in set(expected) - {"obs"}:
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-4, atol=1e-6, err_msg=key)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes(released, name):
    run = released / name
    before = checkpoints.load(run, "latest")["training"]["record"]
    longer = {"ppo": [], "bc": ["epochs=4"]}.get(name, [f"total_steps={before['steps'] + 32}"])
    env = runpy.run_path(HERE / "write.py")["Prices"] if name == "image" else None
    torchpolicy.train([f"resume={run}", *longer], env)
    result = result_of(run)
    assert result["status"] == "finished" and result["updates"] > before["updates"]
    assert ("not exact" in (run / "train.log").read_text()) == (name == "a3c")


def test_the_stopped_run_is_in_the_middle_of_a_rollout(released):
    training = checkpoints.load(released / "ppo")["training"]
    assert (training["record"]["steps"], training["algorithm"]["rollout"]["cursor"]) == (128, 11)


@pytest.mark.parametrize(("name", "loss"), [("ppo", "a2c"), ("bc", "ppo"), ("image", "a2c")])
def test_a_run_starts_another(released, train, name, loss):
    env = runpy.run_path(HERE / "write.py")["Prices"] if name == "image" else None
    options = f"init_from={released / name}", "model.hidden=[8]", "rollout_length=8"
    run = train(f"loss={loss}", *options, "optimizer.lr=0", env=env)
    assert torchpolicy.load(run).updater.flat.equal(torchpolicy.load(released / name).updater.flat)


def test_the_dataset_is_whole_and_names_its_env(released, train):
    dataset = read_minari("cartpole/released-v0")
    assert dataset.episode_start.sum() == 3 and dataset.rewards.sum() == len(dataset)
    assert result_of(train("loss=bc", "data.source=cartpole/released-v0"))["env"] == "CartPole-v1"
