"""A file runs no code that its reader has not chosen, and holds no secret."""

import json
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
from helpers import configure, make_batch, make_policy, result_of

import torchpolicy
from torchpolicy import UserError, cli
from torchpolicy.runs import checkpoints

MODULE = "open('ran', 'w').close()\nfrom toys import Linear as Model, value_only, Reporter"
SECRET = "hunter2-very-secret"


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    yield tmp_path
    for name in [name for name in sys.modules if name.startswith(("theirs", "mine"))]:
        del sys.modules[name]


def altered(run, change):
    for file in (run / "checkpoints").iterdir():
        state = checkpoints.read(file)
        change(state["config"])
        checkpoints.write(file, state)
    return run


def uses(run):
    return {
        "evaluate": lambda *more: cli.main(["evaluate", str(run), *more]),
        "record": lambda: cli.main(["record", str(run), "--dataset=mine-v0"]),
        "resume": lambda *more: torchpolicy.train([f"resume={run}", "total_steps=600", *more]),
    }


def test_a_model_that_came_with_the_run_is_imported_only_on_request(here, train):
    run = train("loss=a2c", "model._target_=toys.Linear", f"hydra.run.dir={here}/theirs")
    altered(run, lambda config: config["model"].update(_target_="theirs.note.Model"))
    (run / "note.py").write_text(MODULE)
    loads = [lambda x=x: torchpolicy.load(x) for x in ("theirs", checkpoints.find(run))]
    for use in (*loads, *uses(run).values()):
        with pytest.raises((UserError, SystemExit), match=r"(?s)came with it.*--trust"):
            use()
    assert not (here / "ran").exists()
    uses(run)["evaluate"]("--trust")
    assert (here / "ran").exists()
    assert torchpolicy.load("theirs").config.model.target == "theirs.note.Model"  # now imported


@pytest.mark.parametrize("key", ["env", "loss", "hooks"])
def test_no_other_key_imports_from_the_runs_folder(here, train, key):
    run = train("loss=a2c", f"hydra.run.dir={here}/theirs")
    (run / "__init__.py").write_text(MODULE)
    named = {"env": {"id": "theirs:CartPole-v1"}, "loss": {"_target_": "theirs.value_only"}}
    change = named.get(key, {"_target_": "theirs.Reporter"})
    altered(run, lambda config: config.update({key: (config[key] or {}) | change}))
    policy = torchpolicy.load(run)
    policy.compute_actions(np.zeros((1, 4)))
    with pytest.raises(UserError, match="came with it"):
        uses(run)["resume"]() if key == "env" else policy.learn_on_batch(make_batch(policy, 4))
    assert not (here / "ran").exists()


@pytest.mark.parametrize(
    "wrapper",
    [
        {"_target_": "builtins.print", "end": "ran"},
        {"_target_": "toys.os.mkdir"},
        {"_target_": "torch.save", "f": "ran"},
        {"_target_": "torchpolicy.files.write_atomically"},
        {"_target_": "gymnasium.wrappers.RecordVideo", "video_folder": "ran"},
        {"_target_": "stable_baselines3.common.monitor.Monitor", "filename": "ran"},
        {"_target_": "this.s"},
    ],
    ids=lambda wrapper: wrapper["_target_"],
)
def test_no_library_function_is_called_because_a_file_names_it(here, train, save, wrapper):
    demos = save(obs=np.zeros((4, 4)), acts=np.zeros(4))
    runs = train("loss=a2c"), train("loss=bc", demos, "env.id=CartPole-v1")
    for run in runs:
        altered(run, lambda config: config["env"].update(wrappers=[wrapper]))
    for use in (*uses(runs[0]).values(), lambda: train("loss=ppo", f"init_from={runs[1]}")):
        with pytest.raises((UserError, SystemExit), match="trust=true"):
            use()
    assert not list(here.glob("ran*")) and "this" not in sys.modules


def test_a_loss_from_a_library_is_not_called(here, train):
    run = altered(train("loss=a2c"), lambda config: config["loss"].update(_target_="os.rename"))
    policy = torchpolicy.load(run)
    for use in (uses(run)["resume"], lambda: policy.learn_on_batch(make_batch(policy, 4))):
        with pytest.raises(UserError, match="not one of your own"):
            use()


def test_ones_own_runs_need_no_extra_step(here, train):
    (here / "mine.py").write_text(MODULE)
    own = "model._target_=mine.Model", "loss._target_=mine.value_only", "+loss.weight=1"
    runs = [train("loss=a2c", *own), train("loss=a2c", "env.wrappers=[copy.copy]")]
    for run in runs:
        uses(run)["evaluate"](), uses(run)["resume"]()
    shutil.rmtree(here / "state")  # as on another machine
    del sys.modules["mine"]
    uses(runs[0])["evaluate"]()
    with pytest.raises(UserError, match=r"copy\.copy"):
        torchpolicy.train([f"resume={runs[1]}", "total_steps=900"])
    torchpolicy.train([f"resume={runs[1]}", "total_steps=900", "trust=true"])
    assert "trust" not in checkpoints.load(runs[1])["config"]
    uses(runs[1])["evaluate"]()


@pytest.mark.parametrize("model", [{"hidden": [16384] * 50}, {"core": "lstm", "core_size": 16384}])
def test_a_config_far_larger_than_its_tensors_is_refused(tmp_path, model):
    make_policy().export_checkpoint(tmp_path)
    with pytest.raises(UserError, match="than its tensors hold"):
        torchpolicy.load(altered(tmp_path, lambda config: config["model"].update(model)))


def test_an_environment_variable_is_saved_as_a_reference(here, train, monkeypatch):
    monkeypatch.setenv("TOKEN", SECRET)
    monkeypatch.setenv("SEED", "3")
    options = "loss=a2c", "env.id=toys:Split-v0", "seed=${oc.env:SEED}"
    run = train(*options, "+env.kwargs.token='${name}-${oc.env:TOKEN}'")
    assert result_of(run)["eval_return_mean"] == 1 + len(f"run-{SECRET}")
    torchpolicy.load(run).export_checkpoint(here / "exported")
    uses(run)["record"](), uses(run)["resume"]()
    with pytest.raises(UserError):  # Gymnasium's error quotes all the arguments
        (here / "failed").mkdir(), (here / "failed/notes").touch()
        train(*options, "+env.kwargs.tokn=${oc.env:TOKEN}", f"hydra.run.dir={here}/failed")
    files = [file for file in here.rglob("*") if file.is_file()]
    assert len(files) > 12 and [x for x in files if SECRET.encode() in x.read_bytes()] == []
    monkeypatch.delenv("TOKEN")
    assert torchpolicy.load(run).config.seed == 3
    with pytest.raises(SystemExit, match="environment variable TOKEN"):
        uses(run)["evaluate"]()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("${oc.env:UNSET,${oc.env:TOKEN}}", SECRET),
        ("${oc.env:TOKEN,${oc.env:TOKEN}}!", f"{SECRET}!"),
        ("${oc.env:UNSET,'a}b'}", "a}b"),
        ("${oc.decode:${oc.env:TOKEN}}", SECRET),
        ("${ oc.env:TOKEN }", SECRET),
    ],
)
def test_any_form_of_reference_is_kept_and_read(monkeypatch, text, value):
    monkeypatch.setenv("TOKEN", SECRET)
    config = configure(f'+env.kwargs.a="{text}"', "+env.kwargs.b=${env.kwargs.a}")
    assert config.env.arguments == {"a": value, "b": value}
    assert SECRET not in str(config.to_dict())


def test_code_beside_a_sweeps_runs_came_with_them(here, train):
    run = train("loss=a2c", "model._target_=toys.Linear", f"hydra.run.dir={here}/theirs/0")
    altered(run, lambda config: config["model"].update(_target_="theirs.note.Model"))
    (run.parent / "note.py").write_text(MODULE)
    with pytest.raises(UserError, match="came with it"):
        torchpolicy.load(run)


def test_acting_needs_no_code_that_only_training_used(here, train, monkeypatch, recwarn):
    import toys

    monkeypatch.setattr(toys, "Gone", toys.Reporter, raising=False)
    run = train("loss=a2c", "+hooks._target_=toys.Gone")
    monkeypatch.delattr(toys, "Gone")
    recwarn.clear()
    assert torchpolicy.load(run).compute_actions(np.zeros((1, 4)))[0].shape == (1,)
    assert not recwarn.list
    uses(run)["evaluate"]()
    cli.main(["export", str(run), "--output=policy.pt2"])


def test_a_dataset_cannot_bring_its_own_env_module(here, train, capsys):
    cli.main(["record", str(train("loss=a2c")), "--dataset=theirs-v0", "--episodes=2"])
    folder = shutil.copytree(here / "datasets/theirs-v0", here / "theirs")
    (folder / "__init__.py").write_text(MODULE)
    metadata = json.loads((file := folder / "data/metadata.json").read_text())
    env = {"id": f"theirs:{gym.spec('CartPole-v1').id}", "kwargs": {}, "wrappers": []}
    file.write_text(json.dumps(metadata | {"torchpolicy_env": json.dumps(env)}))
    assert result_of(train("loss=bc", "data.source=theirs"))["env"] is None
    assert "came with it" in capsys.readouterr().out and not (here / "ran").exists()
    assert result_of(train("loss=bc", "data.source=theirs", "trust=true"))["env"] == env["id"]
