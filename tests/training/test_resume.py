import platform
import signal

import numpy as np
import pytest
import torch
from commands import command
from helpers import result_of, same, scalars, weights
from toys import Counter, Masked, SignalAt

import torchpolicy
from torchpolicy import UserError
from torchpolicy.envs import journal
from torchpolicy.runs import checkpoints

PPO = "loss=ppo", "env.num_envs=2", "rollout_length=50", "epochs=1", "minibatch_size=50"
NEEDS_BOX2D = pytest.mark.skipif(platform.machine() == "aarch64", reason="Box2D has no wheel")


def stopped_run(train, tmp_path, *overrides, updates, env=None):
    SignalAt.countdown = updates
    with pytest.raises(KeyboardInterrupt):
        train(
            *overrides, "+hooks._target_=toys.SignalAt", f"hydra.run.dir={tmp_path}/stop", env=env
        )
    return tmp_path / "stop"


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.id=CartPole-v1"],
        pytest.param(["env.id=LunarLander-v3"], marks=NEEDS_BOX2D),
        ["env.id=Hopper-v5", "optimizer=adamw"],
        ["env.id=Taxi-v4", "model=lstm", "model.prev_action=true", "model.prev_reward=true"],
        ["env.id=Pendulum-v1", "env.backend=async"],
        ["model._target_=toys.Regularized", "compile=false"],
    ],
    ids=" ".join,
)
def test_stopping_does_not_change_the_weights(train, tmp_path, monkeypatch, overrides):
    monkeypatch.setattr(journal, "SPAN", 150)  # so that envs restart from a later episode
    options = *PPO, *overrides, "total_steps=1600", "eval.every=600", "eval.max_steps=50"
    whole = train(*options)
    run = stopped_run(train, tmp_path, *options, updates=17)
    assert result_of(run)["env_steps"] == 900
    assert torchpolicy.train([f"resume={run}"]) == run
    assert same(weights(run), weights(whole))
    logged, expected = scalars(run), scalars(whole)
    for tag in ("schedule/lr", "loss/total", "eval/return", "episode/return"):
        assert logged[tag] == expected[tag]
    for key in ("env_steps", "updates", "eval_env_steps", "eval_return_mean"):
        assert result_of(run)[key] == result_of(whole)[key]
    assert "not exact" not in (run / "train.log").read_text()


def test_a_stop_in_the_middle_of_a_rollout_loses_nothing(train, tmp_path):
    class Signalling(Counter):
        countdown = -1

        def step(self, action):
            Signalling.countdown -= 1
            if Signalling.countdown == 0:
                signal.raise_signal(signal.SIGINT)
            obs, _, *rest = super().step(action)
            return obs, float(action), *rest

    whole = train(*PPO, "total_steps=400", env=Signalling)
    Signalling.countdown = 133
    run = stopped_run(train, tmp_path, *PPO, "total_steps=400", updates=-1, env=Signalling)
    with pytest.raises(UserError, match="pass env="):
        torchpolicy.train([f"resume={run}"])
    torchpolicy.train([f"resume={run}"], env=Signalling)
    assert same(weights(run), weights(whole))


def test_after_a_hard_kill_no_step_is_logged_twice(train, tmp_path):
    run = stopped_run(train, tmp_path, *PPO, "total_steps=800", updates=5)
    file = checkpoints.path_in(run, "latest")
    early = file.read_bytes()
    torchpolicy.train([f"resume={run}"])
    finished = weights(run)
    file.write_bytes(early)  # as if the second process had died before it saved
    torchpolicy.train([f"resume={run}"])
    assert [step for step, _ in scalars(run)["loss/total"]] == list(range(100, 801, 100))
    assert same(weights(run), finished)


def test_an_env_that_cannot_be_restored_says_so(train):
    class Unseeded(Counter):
        def observe(self):
            return np.random.default_rng().random(1, np.float32)

    run = train(*PPO, env=Unseeded)
    torchpolicy.train([f"resume={run}", "total_steps=400"], env=Unseeded)
    assert "not exact" in (run / "train.log").read_text()
    assert result_of(run)["env_steps"] == 400


def test_a3c_continues_from_the_same_learner_state(train):
    run = train("loss=a3c", "compile=false")
    first = result_of(run)
    torchpolicy.train([f"resume={run}", "total_steps=1000", "workers=1"])
    result, policy = result_of(run), torchpolicy.load(run)
    assert "not exact" in (run / "train.log").read_text()
    assert result["updates"] > first["updates"]
    assert policy.updater.state()["0"]["step"] == result["updates"]
    assert policy.network.normalizers["obs"].count == result["env_steps"]


def test_a_key_with_no_effect_is_refused_on_a_resume_too(train):
    run = train("loss=dqn", "total_steps=20", "compile=false")
    with pytest.raises(UserError, match=r"data\.share has no effect without data\.source"):
        torchpolicy.train([f"resume={run}", "total_steps=40", "data.share=0.2"])


def test_each_override_is_applied_or_refused_by_name(train):
    run = train(*PPO)
    for override in (
        "model.hidden=[8]",
        "loss=a2c",
        "env.id=Acrobot-v1",
        "seed=3",
        "optimizer=sgd",
    ):
        with pytest.raises(UserError, match=f"{override.partition('=')[0]} cannot change"):
            torchpolicy.train([f"resume={run}", override])
    with pytest.raises(UserError, match="Did you mean clip"):
        torchpolicy.train([f"resume={run}", "loss.clipp=0.1"])
    with pytest.raises(UserError, match="total_steps=100 has no effect"):
        torchpolicy.train([f"resume={run}", "total_steps=100"])

    changes = "total_steps=400", "optimizer.lr=0.125", "schedule=constant", "loss.clip=0.5"
    changes += ("loss.max_kl=null",)
    torchpolicy.train([f"resume={run}", *PPO, *changes])
    logged = scalars(run)
    assert (logged["schedule/lr"][-1], logged["schedule/clip"][-1]) == ((400, 0.125), (400, 0.5))
    finished = weights(run)
    torchpolicy.train([f"resume={run}"])
    assert same(weights(run), finished)
    assert scalars(run) == logged


def test_init_from_starts_a_new_run_from_the_policy(train):
    first = train(*PPO)
    second = train("loss=a2c", f"init_from={first}", "optimizer.lr=0", "seed=1")
    old, new = torchpolicy.load(first), torchpolicy.load(second)
    assert torch.equal(old.updater.flat, new.updater.flat)
    assert new.network.normalizers["obs"].count == 200 + result_of(second)["env_steps"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("env.id=Acrobot-v1", "observation space is Box"),
        ("model.hidden=[8]", r"model\.hidden is \[8\] here and \[64, 64\] there"),
        ("model.activation=relu", r"model\.activation"),
        ("model=lstm", r"model\.core is lstm"),
    ],
)
def test_init_from_names_a_mismatch(train, override, message):
    with pytest.raises(UserError, match=message):
        train("loss=a2c", f"init_from={train(*PPO, 'compile=false')}", override)


def test_evaluate_repeats_the_runs_own_evaluation_and_changes_nothing(train, tmp_path):
    run = train(*PPO, "env.id=Pendulum-v1")
    before = checkpoints.path_in(run, "latest").read_bytes()
    code, output = command("evaluate", run, cwd=tmp_path)
    assert code == 0
    assert f"mean return {result_of(run)['eval_return_mean']:.2f}" in output
    assert checkpoints.path_in(run, "latest").read_bytes() == before


def test_an_env_that_refuses_the_replayed_actions_starts_anew(train):
    class Unseeded(Masked):
        def show(self):
            self.np_random = np.random.default_rng()
            return super().show()

    run = train(*PPO, env=lambda: Unseeded("info"))
    torchpolicy.train([f"resume={run}", "total_steps=400"], env=lambda: Unseeded("info"))
    assert "not exact" in (run / "train.log").read_text()


def test_hidden_state_that_shows_in_the_reward_is_noticed(train, monkeypatch):
    class Curriculum(Counter):
        age = 0

        def step(self, action):
            self.age += 1
            obs, _, *rest = super().step(action)
            return obs, self.age, *rest

    monkeypatch.setattr(journal, "SPAN", 30)
    run = train(*PPO, env=Curriculum)
    torchpolicy.train([f"resume={run}", "total_steps=400"], env=Curriculum)
    assert "not exact" in (run / "train.log").read_text()


def test_overrides_of_a_finished_run_are_refused(train):
    with pytest.raises(UserError, match=r"optimizer\.lr=0\.5 has no effect"):
        torchpolicy.train([f"resume={train(*PPO)}", "loss=ppo", "optimizer.lr=0.5"])


def test_the_best_checkpoint_is_never_replaced_by_a_worse_one(train):
    file = checkpoints.path_in(run := train(*PPO), "best")
    checkpoints.write(file, checkpoints.read(file) | {"eval_return": 1e9})  # found after the save
    best = file.read_bytes()
    torchpolicy.train([f"resume={run}", "total_steps=400"])
    assert file.read_bytes() == best
