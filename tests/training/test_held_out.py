import csv

import numpy as np
import pytest
import yaml
from commands import command
from helpers import configure, result_of, same, scalars, weights
from levels import Level, Splits

import torchpolicy
from torchpolicy import Callback, UserError, cli
from torchpolicy.training.trend import is_rising

SPLITS = (
    *("loss=a2c", "env.id=levels:Splits-v0", "+eval.env.kwargs.split=test", "compile=false"),
    *("callbacks=[{_target_:levels.StartsOnZero}]", "optimizer=sgd", "optimizer.lr=0.3"),
    *("rollout_length=8", "total_steps=1280", "eval.every=64", "eval.episodes=1"),
)


def test_best_and_the_result_follow_the_held_out_env(train, capsys):
    run = train(*SPLITS, "+eval.env.kwargs.bound=7")
    result, on_training = result_of(run), {"env.kwargs.split": "train"}
    assert (result["best_eval_return"], result["eval_return_mean"]) == (1, 0)
    for which, held_out in (("best", 1), ("latest", 0)):
        assert torchpolicy.evaluate(run, checkpoint=which).returns == [held_out]
        other = torchpolicy.evaluate(run, checkpoint=which, overrides=on_training)
        assert other.returns == [1 - held_out]
    assert "Evaluation return on the held-out env: 0.00" in capsys.readouterr().out
    cli.main(["evaluate", str(run), "--episodes", "2", "+env.kwargs.split=train"])
    assert "mean return 1.00 +- 0.00 over 2" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"eval\.env\.kwargs\.split cannot change"):
        torchpolicy.train([f"resume={run}", "total_steps=2000", "eval.env.kwargs.split=train"])


def test_optuna_and_the_report_prefer_what_the_held_out_env_prefers(tmp_path):
    sweep = "-m", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0", "hydra.sweeper.n_jobs=1"
    trials = "optimizer.lr=0,0.3", "hydra.sweeper.n_trials=4", "hydra.sweep.dir=sweep"
    fixed = [each for each in SPLITS if not each.startswith("optimizer.lr")]
    code, output = command("train", *sweep, *fixed, *trials, cwd=tmp_path)
    assert code == 0, output
    best = yaml.safe_load((tmp_path / "sweep/optimization_results.yaml").read_text())
    assert (best["best_params"], best["best_value"]) == ({"optimizer.lr": 0}, 1)
    cli.main(["report", str(tmp_path / "sweep")])
    with (tmp_path / "sweep/report/summary.csv").open() as file:
        rows = [(row["group"], float(row["mean"])) for row in csv.DictReader(file)]
    assert rows == [("optimizer.lr=0.0", 1), ("optimizer.lr=0.3", 0)]


def test_what_is_not_given_is_trainings_but_another_id_inherits_no_kwargs():
    wrapper = "env.wrappers=[gymnasium.wrappers.FlattenObservation]"

    def held_out(*overrides):
        config = configure("env.id=A", "+env.kwargs.x=1", "+env.kwargs.y=2", wrapper, *overrides)
        env = config.eval.env.over(config.env)
        return env.id, env.kwargs, len(env.wrappers)

    assert held_out("+eval.env.kwargs.y=3") == ("A", {"x": 1, "y": 3}, 1)
    nested = "+env.kwargs.z={a:1,b:2}", "+eval.env.kwargs.z.b=3"
    assert held_out(*nested)[1]["z"] == {"a": 1, "b": 3}
    assert held_out("eval.env.id=B", "+eval.env.kwargs.z=4") == ("B", {"z": 4}, 1)
    assert held_out("eval.env.id=A", "eval.env.wrappers=[]") == ("A", {"x": 1, "y": 2}, 0)


@pytest.mark.parametrize("options", [{"loss": "a3c"}, {"loss": "ppo", "env.num_envs": 1}])
def test_it_can_come_from_python_and_must_again_on_a_resume(tmp_path, options):
    envs = {"env": Level, "eval_env": lambda: Level(5.0)}
    run = torchpolicy.train(options | {"total_steps": 64, "hydra.run.dir": tmp_path}, **envs)
    assert result_of(run)["eval_return_mean"] == 20
    assert {value for _, value in scalars(run)["episode/return"]} == {4}
    with pytest.raises(UserError, match="Pass eval_env="):
        torchpolicy.train({"resume": run, "total_steps": 1000}, env=Level)
    torchpolicy.train({"resume": run, "total_steps": 1000}, **envs)
    assert result_of(run)["eval_return_mean"] == 20


def test_a_clone_is_judged_on_it_but_fine_tunings_trials_never_see_it(train, save):
    data = save(obs=np.zeros((64, 1)), acts=np.arange(64) % 2)
    alone = train("loss=bc", data, "eval.env.id=levels:Level-v0", "+eval.env.kwargs.level=2")
    assert result_of(alone)["eval_return_mean"] == 8
    run = train(
        "loss=ppo", f"init_from={alone}", "env.id=levels:Level-v0", "+eval.env.kwargs.level=5"
    )
    logged = scalars(run)
    assert {value for _, value in logged["fine_tune/trial_return"]} == {4}
    assert {value for _, value in logged["eval/return"]} == {20}


def test_it_chooses_a_clones_best_weights(train, save):
    data = save(obs=np.ones((512, 1)), acts=np.ones(512, int), dones=np.ones(512))
    options = [each for each in SPLITS if each.startswith(("env", "+eval", "call", "optim"))]
    run = train("loss=bc", data, *options, "epochs=20", "eval.every=200")
    assert (result_of(run)["best_eval_return"], result_of(run)["eval_return_mean"]) == (1, 0)
    assert torchpolicy.evaluate(run).mean == 1


def test_one_instance_cannot_be_both(tmp_path):
    only, options = Level(), {"loss": "ppo", "env.num_envs": 1, "hydra.run.dir": tmp_path}
    with pytest.raises(UserError, match="the same env twice"):
        torchpolicy.train(options, env=lambda: only, eval_env=lambda: only)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.env.id=Pendulum-v1"], "held-out env does not fit"),
        (["eval.env.id=CartPol-v1"], r"\(eval.env\) cannot be used"),
        (["eval.env.kwargs.year=1"], r"\+eval.env.kwargs.year"),
        (["eval.env.id=CartPole-v1", "eval.episodes=0"], "eval.env has no effect"),
        (["eval.stop_at=0"], "evaluates only at the end"),
    ],
)
def test_mistakes_are_named(train, overrides, message):
    with pytest.raises(UserError, match=message):
        train("loss=a2c", *overrides)


@pytest.mark.parametrize("options", [["loss=a3c"], ["loss=a2c"], ["loss=a2c", "env.num_envs=1"]])
def test_stop_at_keeps_the_very_weights_that_reached_it(tmp_path, options):
    class Keeper(Callback):
        def on_evaluation(self, run, metrics):
            self.weights = run.policy.get_weights()

    only, long = Splits(), ("total_steps=1e6", "eval.every=300", f"hydra.run.dir={tmp_path}")
    long += ("compile=false",)  # or so long a run would be compiled
    make = (lambda: only) if "env.num_envs=1" in options else Splits
    run = torchpolicy.train([*options, *long, "eval.stop_at=1"], make, callbacks=[kept := Keeper()])
    result = result_of(run)
    assert (result["status"], result["stopped_by"]) == ("finished", "eval.stop_at")
    assert result["eval_return_mean"] == 1 and result["env_steps"] < 5000
    assert same(weights(run), kept.weights)


def test_patience_counts_evaluations_with_no_new_best_and_starts_again_on_a_resume(train):
    options = "loss=a2c", "env.id=levels:Level-v0", "total_steps=1e5", "eval.every=256"
    run = train(*options, "eval.patience=3")
    assert (result_of(run)["env_steps"], result_of(run)["stopped_by"]) == (1024, "eval.patience")
    assert "Evaluation took 32 steps" in (run / "train.log").read_text()
    assert result_of(torchpolicy.train({"resume": run}))["env_steps"] == 1792


def test_only_a_return_that_is_still_rising_is_called_so(train):
    steps, noise = np.arange(1, 101), np.random.default_rng(0).normal(size=100)

    def rising(values, evaluations=()):
        return is_rising(list(zip(steps, values, strict=True)), list(evaluations), 100)

    assert rising(steps + 3 * noise)
    assert not any(map(rising, (noise, 0 * noise, -steps, np.minimum(steps, 50) + noise)))
    assert not rising(steps, [(50, 500), (100, 500)])
    options = "loss=a2c", "env.id=levels:Level-v0", "total_steps=5120"
    climbing = train(*options, "callbacks=[{_target_:levels.Climb}]")
    assert "still rising" in (climbing / "train.log").read_text()
    assert "still rising" not in (train(*options) / "train.log").read_text()
