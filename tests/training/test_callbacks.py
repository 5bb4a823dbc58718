import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import result_of, same, scalars, weights
from levels import Curriculum, Interrupt, Level, TensorLevel

import torchpolicy
from torchpolicy import Callback, UserError

SMALL = "env.num_envs=2", "rollout_length=8", "total_steps=640", "log_every=64", "eval.every=160"
MOVES = "callbacks=[{_target_:levels.Curriculum,after:320}]"
ENVS = {
    "sync": ["env.id=levels:Level-v0"],
    "async": ["env.id=levels:Level-v0", "env.backend=async"],
    "tensor": ["env.id=levels:TensorLevel-v0"],
    "compiled": ["env.id=levels:TensorLevel-v0", "compile=true"],
    "buffer": ["env.id=levels:TensorLevel-v0", "+env.kwargs.as_buffer=true", "compile=true"],
}


def values(run, tag):
    return [value for _, value in scalars(run)[tag]]


def run_with(folder, *overrides, **arguments):
    return torchpolicy.train([*SMALL, f"hydra.run.dir={folder}", *overrides], **arguments)


@pytest.mark.parametrize(
    ("loss", "env"), [*(("ppo", env) for env in ENVS), *(("a3c", env) for env in list(ENVS)[:3])]
)
def test_a_curriculum_changes_every_training_env_and_no_other(train, loss, env):
    run = train(f"loss={loss}", *SMALL, *ENVS[env], MOVES)
    logged = scalars(run)
    assert {x for step, x in logged["episode/return"] if step <= 320} == {4}
    assert {x for step, x in logged["episode/return"] if step > 480} == {12}
    assert set(values(run, "eval/return")) == {4}
    assert len(logged["curriculum/moved"]) == 1
    assert "eagerly, since" not in (run / "train.log").read_text()


def test_it_reaches_a_vector_env(train):
    run = train("loss=a2c", *SMALL, MOVES, env=lambda: gym.vector.SyncVectorEnv([Level] * 2))
    assert values(run, "episode/return")[-1] == 12


@pytest.mark.parametrize("loss", ["loss=ppo", "loss=dyna"])
def test_evaluation_that_borrows_the_only_env_gets_it_as_it_was_made(train, loss):
    only = Level()
    quick = ["dynamics.updates=1", "imagination.iterations=1", "compile=false"]
    options = [*SMALL, "env.num_envs=1", *(quick if "dyna" in loss else [])]
    run = train(loss, *options, MOVES, env=lambda: only)
    assert values(run, "episode/return")[-1] == 12
    assert set(values(run, "eval/return")) == {4}


def test_it_reaches_the_tensor_version_of_a_stock_env(train):
    still = "callbacks=[{_target_:levels.Curriculum,name:x_threshold,value:0}]"
    run = train("loss=a2c", *SMALL, "env.num_envs=16", "log_every=128", still)
    assert result_of(run)["backend"] == "tensor"
    assert values(run, "episode/length")[-1] == 1 < result_of(run)["eval_return_mean"]


@pytest.mark.parametrize("env", ["sync", "async", "tensor", "buffer"])
def test_a_run_with_a_curriculum_resumes_exactly(tmp_path, env):
    options = "loss=a2c", *ENVS[env], "compile=false"
    whole = run_with(tmp_path / "whole", *options, callbacks=[Curriculum(after=320)])
    with pytest.raises(KeyboardInterrupt):
        run_with(tmp_path / "run", *options, callbacks=[Curriculum(after=320), Interrupt(384)])
    run = torchpolicy.train({"resume": tmp_path / "run"})
    assert same(weights(run), weights(whole))
    log = (run / "train.log").read_text()
    assert "not exact" not in log and "without its callback Curriculum, Interrupt" in log


@pytest.mark.parametrize("options", [["loss=a3c"], ["loss=a2c", "env.replay_on_resume=false"]])
def test_attributes_are_set_before_the_new_episodes_of_a_resume(train, options):
    run = train(*options, *SMALL, *ENVS["sync"], MOVES, "forgetting.observations=0")
    normalizer = torchpolicy.load(run).network.normalizers["obs"]
    torchpolicy.train([f"resume={run}", "total_steps=800", "callbacks=[]"])
    assert values(run, "episode/return")[-1] == 12
    later = torchpolicy.load(run).network.normalizers["obs"]
    added = later.mean * later.count - normalizer.mean * normalizer.count
    assert added / (later.count - normalizer.count) == pytest.approx(np.mean([3, 1, 2, 3]))


@pytest.mark.parametrize("options", [["loss=a2c"], ["loss=a3c"], ["loss=a2c", "env.backend=async"]])
def test_a_mistyped_attribute_is_refused_and_the_run_resumes(tmp_path, options):
    with pytest.raises(UserError, match=r"no attribute levl to set.\nDid you mean level"):
        run_with(tmp_path, *options, *ENVS["sync"], callbacks=[Curriculum("levl")])
    assert result_of(tmp_path)["env_steps"] >= 160
    assert result_of(torchpolicy.train({"resume": tmp_path}))["status"] == "finished"


class Diary(Callback):
    def __init__(self, fails_in=None):
        self.fails_in, self.calls, self.written = fails_in, [], {}

    def note(self, name, run):
        self.calls.append((name, run.steps))
        if name == self.fails_in and (run.steps >= 320 or name == "start"):
            raise KeyError("mine")

    def on_start(self, run):
        run.state["starts"] = (*run.state.get("starts", ()), run.steps)
        self.note("start", run)

    def on_log(self, run, metrics):
        assert "loss/total" in metrics
        self.note("log", run)

    def on_evaluation(self, run, metrics):
        assert metrics.keys() == {"eval/return", "eval/length"}
        self.note("evaluation", run)

    def on_scalars(self, run, step, values):
        for tag, value in values.items():
            self.written.setdefault(tag, []).append((step, float(np.float32(value))))

    def on_end(self, run):
        self.status, self.state = run.result["status"], run.state
        self.note("end", run)


def test_a_watcher_sees_everything_and_changes_nothing(tmp_path):
    class Player(Callback):
        def on_log(self, run, metrics):
            run.log({"own/return": torchpolicy.evaluate(run.policy, episodes=1).mean})

    options = "loss=ppo", "env.id=Pendulum-v1", "env.num_envs=8", "eval.episodes=1"
    run = run_with(tmp_path / "a", *options, callbacks=[diary := Diary(), Player()])
    assert same(weights(run), weights(run_with(tmp_path / "b", *options)))
    assert diary.written == scalars(run) and len(diary.written["own/return"]) == 10
    assert (diary.calls[0], diary.calls[-1]) == (("start", 0), ("end", 640))
    torchpolicy.train({"resume": run, "total_steps": 704}, callbacks=[diary])
    assert (diary.status, diary.state) == ("finished", {"starts": (0, 640)})


@pytest.mark.parametrize(
    ("hook", "steps"), [("start", 0), ("log", 320), ("evaluation", 320), ("end", 640)]
)
def test_an_error_in_a_callback_saves_the_run_first(tmp_path, hook, steps):
    with pytest.raises(KeyError, match="mine"):
        callbacks = [Diary(hook), other := Diary()]
        run_with(tmp_path, "loss=a2c", "checkpoint.every=0", callbacks=callbacks)
    assert result_of(tmp_path)["env_steps"] == steps
    assert torchpolicy.load(tmp_path).learner.updates == steps // 16
    assert other.status == ("finished" if hook == "end" else "failed")


def test_state_that_cannot_be_saved_costs_no_training(tmp_path):
    class Careless(Callback):
        def on_evaluation(self, run, metrics):
            run.state["path"] = run.path

    with pytest.raises(UserError, match=r"run\.state holds a \w*Path"):
        run_with(tmp_path, "loss=a2c", "checkpoint.every=0", callbacks=[Careless()])
    assert torchpolicy.load(tmp_path).learner.updates == 10


def test_a_method_that_would_never_be_called_is_refused():
    with pytest.raises(
        UserError, match=r"on_evaluate would never be called.\nDid you mean on_evalu"
    ):
        type("Mine", (Callback,), {"on_evaluate": print})


def test_a_whole_number_buffer_takes_no_fraction(tmp_path):
    def make():
        (env := TensorLevel(as_buffer=True)).level = torch.tensor(1)
        return env

    with pytest.raises(UserError, match="level cannot take that value"):
        run_with(tmp_path, "loss=a2c", env=make, callbacks=[Curriculum(value=1.9)])


def test_stop_ends_the_run_as_finished_and_evaluates_it(tmp_path, save):
    class Enough(Callback):
        def on_log(self, run, metrics):
            run.stop()

    result = result_of(run_with(tmp_path / "a", "loss=a2c", callbacks=[Enough()]))
    assert (result["status"], result["stopped_by"]) == ("finished", "a callback")
    assert result["env_steps"] == result["eval_at_step"] == 64
    data = save(obs=np.zeros((512, 1)), acts=np.arange(512) % 2)
    cloning = "loss=bc", data, "epochs=100", f"hydra.run.dir={tmp_path}/b"
    assert result_of(torchpolicy.train(cloning, callbacks=[Enough()]))["epochs"] == 1


def test_someone_elses_run_starts_no_callback_of_its_own_choice(train, monkeypatch, tmp_path):
    run = train("loss=a2c", "callbacks=[{_target_:torchpolicy.Callback}]")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    torchpolicy.load(run)
    with pytest.raises(UserError, match="could send the run's data elsewhere"):
        torchpolicy.train({"resume": run, "total_steps": 512})
    torchpolicy.train({"resume": run, "total_steps": 512, "callbacks": []})
