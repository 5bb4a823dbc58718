import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import make_job, make_policy, result_of, sample, scalars
from hypothesis import given, settings
from hypothesis import strategies as st
from levels import Level
from toys import Linear, Masked

import torchpolicy
from torchpolicy import UserError
from torchpolicy.config.python_overrides import as_text
from torchpolicy.data.minari_format import read_minari

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="$"), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.floats(allow_nan=False)
WORDS = st.sampled_from(["null", "True", "1e3", "a,b", "it's", "C:\\x\\", "inf", "a:b", "[", ""])
VALUES = st.recursive(SCALARS | TEXT | WORDS, lambda inner: st.lists(inner, max_size=3))


@settings(max_examples=10)
@given(st.lists(VALUES, min_size=12, max_size=12))
def test_a_dicts_values_arrive_as_they_were(values):
    kwargs = {f"k{index}": value for index, value in enumerate(values)}
    assert make_job(*as_text({"env": {"kwargs": kwargs}})).config.env.kwargs == kwargs


def test_a_dict_takes_groups_arrays_and_classes():
    overrides = {"loss": "ppo", "model.hidden": np.array([8, 4]), "optimizer.lr": np.float32(0.5)}
    overrides |= {"env.wrappers": [gym.wrappers.FlattenObservation], "groups.actor.every": 2}
    config = make_job(*as_text(overrides)).config
    assert (config.loss.algorithm, config.model.hidden, config.optimizer.lr) == ("ppo", [8, 4], 0.5)
    assert config.env.wrappers[0].target.endswith(".FlattenObservation")
    assert config.groups["actor"].every == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"overrides": {"optimiser.lr": 1}}, "Did you mean optimizer.lr"),
        ({"overrides": {"env.kwargs.table": object()}}, "env=lambda"),
        ({"model": torch.nn.Linear(1, 1)}, "not an instance"),
        ({"loss": "ppo"}, "Choose by name"),
        ({"callbacks": [torchpolicy.Callback]}, r"MyCallback\(\)"),
        ({"eval_env": Level()}, "eval_env=lambda"),
    ],
)
def test_mistakes_are_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        torchpolicy.train(**arguments)
    assert not list(tmp_path.glob("outputs/*/*"))


def test_objects_reach_a3cs_workers_and_each_run_keeps_its_own(tmp_path, capsys):
    def model_that_picks(action):
        class Fixed(Linear):
            def forward(self, obs):
                logits, value = super().forward(obs)
                return logits + 100 * torch.eye(2)[action], value

        return Fixed

    def loss(output, batch, *, weight):
        return output.value.square().mean(), {"own/weight": weight}

    short = {"total_steps": 256, "workers": 1, "loss.weight": 0.25}
    runs = [
        torchpolicy.train(
            short | {"hydra.run.dir": tmp_path / str(action)},
            Level,
            model=model_that_picks(action),
            loss=partial(loss) if action else loss,
            quiet=True,
        )
        for action in (0, 1)
    ]
    assert "<partial>" in torchpolicy.load(runs[1]).config.loss.target
    assert capsys.readouterr() == ("", "")
    assert [torchpolicy.load(run).predict([0])[0] for run in runs] == [0, 1]
    steps, values = torchpolicy.history(runs[0])["own/weight"]
    assert list(zip(steps, values, strict=True)) == scalars(runs[0])["own/weight"]
    assert set(values) == {0.25}
    torchpolicy.train({"resume": runs[0], "total_steps": 1024}, Level, model=model_that_picks(0))
    assert result_of(runs[0])["env_steps"] >= 1024


def test_a_scripts_model_is_given_again_in_another_process(tmp_path):
    head = "import toys, torchpolicy\nclass Mine(toys.Linear): pass\n"
    first = "torchpolicy.train({'loss': 'a2c', 'total_steps': 9, 'hydra.run.dir': 'r'}, model=Mine)"
    run = partial(subprocess.run, cwd=tmp_path, check=True)
    run([sys.executable, "-c", f"import sys; sys.path += {sys.path}\n{head}{first}"])
    with pytest.raises(UserError, match="defined in a script or a notebook"):
        torchpolicy.load(tmp_path / "r")
    assert torchpolicy.load(tmp_path / "r", model=Linear).predict(np.zeros(4))[0] in (0, 1)


NESTED = gym.spaces.Dict(
    where=gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (2,))]),
    flags=gym.spaces.MultiBinary(2),
)


@pytest.mark.parametrize("options", [[], ["model=lstm", "model.prev_action=true"]])
def test_predict_is_compute_actions_for_one_observation(options):
    policy = make_policy(*options, obs=NESTED, action=NESTED)
    state = batch_state = previous = None
    for seed in range(4):
        obs = sample(NESTED, seed=seed)
        action, state = policy.predict(obs, state)
        batch = gym.vector.utils.concatenate(
            NESTED, [obs], gym.vector.utils.create_empty_array(NESTED)
        )
        previous, batch_state, _ = policy.compute_actions(batch, batch_state, prev_actions=previous)
        assert NESTED.contains(action) and (state is None) == (not options)
        assert np.array_equal(action["where"][1], previous["where"][1][0])
    with pytest.raises(UserError, match="For a batch, use compute_actions"):
        policy.predict(sample(NESTED, 2))


def test_predict_obeys_a_mask():
    policy = make_policy(masked=True)
    assert [policy.predict(np.zeros(3), action_mask=x)[0] for x in np.eye(3)] == [0, 1, 2]


def balance(obs):
    return int(obs[2] + obs[3] > 0)


def test_a_function_a_policy_and_a_run_play_the_same_episodes(train):
    run = train("loss=a2c", "eval.episodes=5")
    policy, state = torchpolicy.load(run), torch.get_rng_state()
    agents = run, str(run), policy, lambda obs: policy.predict(obs)[0]
    envs = None, "CartPole-v1", lambda: gym.make("CartPole-v1"), gym.make("CartPole-v1")
    results = [torchpolicy.evaluate(*pair, episodes=5) for pair in zip(agents, envs, strict=True)]
    assert all(each == results[0] for each in results)
    assert results[0].mean == result_of(run)["eval_return_mean"]
    assert state.equal(torch.get_rng_state())


def test_a_controller_is_reset_given_masks_clipped_and_checked():
    class Counting:
        resets = 0

        def reset(self):
            self.resets += 1

        def __call__(self, obs):
            return 0

    assert torchpolicy.evaluate(agent := Counting(), Level, 3).returns == [4] * agent.resets
    assert agent.resets == 3
    legal = torchpolicy.evaluate(
        lambda obs, action_mask: action_mask.argmax(), lambda: Masked("info"), 2
    )
    assert len(legal.returns) == 2
    returns = [torchpolicy.evaluate(lambda _, x=x: x, "Pendulum-v1", 1).mean for x in (2, [50.0])]
    assert returns[0] == returns[1]
    for wrong in (2, 0.5, None, [0, 1]):
        with pytest.raises(UserError, match=r"which is not in Discrete\(2\)"):
            torchpolicy.evaluate(lambda obs, x=wrong: x, "CartPole-v1")
    with pytest.raises(UserError, match="no env is named"):
        torchpolicy.evaluate(balance)


@pytest.mark.parametrize("env", ["CartPole-v1", lambda: gym.make("CartPole-v1"), Level])
def test_a_controller_is_recorded_and_cloned(train, env):
    agent = (lambda obs: int(obs[0] > 1)) if env is Level else balance
    torchpolicy.record(agent, env=env, dataset="mine/rule-v0", episodes=3)
    data = read_minari("mine/rule-v0")
    assert data.actions[""].tolist() == [agent(obs) for obs in data.observations[""]]
    clone = train("loss=bc", "data.source=mine/rule-v0")
    assert (result_of(clone)["eval_return_mean"] is None) == (env is Level)


def test_an_infinite_argument_reaches_the_env_and_its_checkpoint(train):
    run = train("loss=a2c", "env.id=MountainCar-v0", "+env.kwargs.goal_velocity=-inf")
    torchpolicy.train([f"resume={run}", "total_steps=400"])
    assert torchpolicy.load(run).config.env.kwargs == {"goal_velocity": -np.inf}
