import tempfile

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from helpers import CHOICE, VECTOR, collect, make_batch, make_policy, result_of, same, sample
from hypothesis import given, settings
from hypothesis import strategies as st
from toys import Strict

import torchpolicy
from torchpolicy.spaces.leaves import Leaves
from torchpolicy.spaces.normalizer import Normalizer

sizes, starts = st.integers(1, 4), st.integers(-3, 3)
shapes = st.lists(sizes, max_size=2).map(tuple)
boxes = st.builds(
    lambda shape, dtype, bounds: spaces.Box(*bounds, shape, dtype),
    shapes,
    st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.uint16, np.int32, np.int64]),
    st.sampled_from([(0, 1), (3, 200)]),
) | st.builds(
    lambda shape, bounds: spaces.Box(*bounds, shape),
    shapes,
    st.sampled_from([(-np.inf, np.inf), (2, np.inf), (-0.4, 0.1), (1, 1)]),
)
discrete = st.one_of(
    st.builds(spaces.Discrete, sizes, start=starts),
    st.lists(st.tuples(sizes, starts), min_size=1, max_size=3).map(
        lambda pairs: spaces.MultiDiscrete([n for n, _ in pairs], start=[s for _, s in pairs])
    ),
    st.builds(lambda: spaces.MultiDiscrete([[2, 3], [4, 1]])),
    st.builds(spaces.MultiBinary, sizes | st.tuples(sizes, sizes)),
)
images = st.sampled_from([(8, 9, 3), (2, 8, 8), (9, 9)]).map(
    lambda s: spaces.Box(0, 255, s, np.uint8)
)


def nested(leaves):
    def containers(children):
        keys = st.sampled_from(["b", "a", "some key", "items"])
        pairs = st.dictionaries(keys, children, min_size=1, max_size=3)
        lists = st.lists(children, min_size=1, max_size=3)
        return pairs.map(lambda d: spaces.Dict(list(d.items()))) | lists.map(spaces.Tuple)

    return st.recursive(leaves, containers, max_leaves=4)


def flat(space, value):
    return {name: leaf.pick(value) for name, leaf in Leaves("x", space).items()}


@settings(max_examples=15)
@given(
    nested(boxes | discrete | images),
    nested(boxes | discrete),
    st.sampled_from(["auto", "lstm", "gru"]),
    st.sampled_from(["a2c", "ppo"]),
    st.booleans(),
)
def test_any_nested_spaces_train_save_load_and_act(obs, action, model, loss, previous):
    sizes = ["total_steps=16", "env.num_envs=2", "rollout_length=4", "eval.every=0"]
    options = [f"model={model}", f"loss={loss}", f"model.prev_action={previous}", *sizes]
    with tempfile.TemporaryDirectory() as run:
        torchpolicy.train([*options, f"hydra.run.dir={run}"], lambda: Strict(obs, action))
        policy, again = torchpolicy.load(run), torchpolicy.load(run)
    assert (policy.observation_space, policy.action_space) == (obs, action)
    batch = sample(obs, 3)
    for explore in (False, True):
        actions, state, extra = policy.compute_actions(batch, explore=explore)
        for name, leaf in Leaves("x", batch_space(action, 3)).items():
            assert leaf.space.contains(leaf.pick(actions)), name
            assert leaf.pick(actions).dtype == leaf.space.dtype
        assert len(state) == policy.num_state_tensors()
        assert np.isfinite([extra["value"], extra["logp"]]).all()
    first, second = (flat(action, each.compute_actions(batch)[0]) for each in (policy, again))
    assert same(first, second)


def test_a_discrete_space_that_starts_below_zero(train):
    def env():
        return Strict(action_space=spaces.Discrete(3, start=-1), reward=lambda a: float(a == -1))

    policy = torchpolicy.load(train("loss=a2c", "total_steps=20000", env=env))
    assert policy.compute_actions(sample(policy.observation_space, 5))[0].tolist() == [-1] * 5


def test_a_box_far_from_zero_is_rescaled_and_its_log_probability_is_unclipped():
    policy = make_policy(action=spaces.Box(300, 500, (1,)))
    with torch.no_grad():
        policy.model.actor[-1].weight.zero_()
    obs = sample(VECTOR, 200)
    assert (policy.compute_actions(obs)[0] == 400).all()
    actions, _, extra = policy.compute_actions(obs, explore=True)
    unclipped = extra["unclipped_actions"]
    assert unclipped.max() > 500 == actions.max()
    np.testing.assert_allclose(actions, unclipped.clip(300, 500), rtol=1e-6)  # float32
    density = torch.distributions.Normal(0, 1).log_prob(torch.tensor((unclipped[:, 0] - 400) / 100))
    np.testing.assert_allclose(extra["logp"], density, atol=1e-4)
    batch = make_batch(policy, 200) | {"obs": obs, "actions": unclipped, "logp": extra["logp"]}
    assert policy.compute_gradients(batch)[1]["policy/kl"] == pytest.approx(0, abs=1e-6)


def test_rollouts_keep_the_unclipped_sample():
    space = spaces.Box(300, 500, (1,), np.float64)
    _, algorithm, _ = collect(env=lambda: Strict(action_space=space))
    batch = algorithm.rollout.batch
    assert batch["sample"].abs().max() > 1
    density = torch.distributions.Normal(batch["logits"], 1).log_prob(batch["sample"])
    torch.testing.assert_close(batch["logp"], density[:, 0])


def test_float64_observations_keep_their_digits(train):
    obs = spaces.Box(1e9, 1e9 + 1, (1,), np.float64)
    action = spaces.Box(-1, 1, (1,), np.float64)
    policy = torchpolicy.load(train("loss=a2c", env=lambda: Strict(obs, action)))
    actions, _, extra = policy.compute_actions(np.array([[1e9 + 0.2], [1e9 + 0.8]]))
    assert actions.dtype == np.float64
    assert extra["value"][0] != extra["value"][1]


@pytest.mark.parametrize(
    ("shape", "lit", "channels", "channel"),
    [
        ((3, 10, 12), (1, 4, 7), 3, 1),
        ((10, 12, 3), (4, 7, 1), 3, 1),
        ((10, 12), (4, 7), 1, 0),
        ((2, 10, 12, 3), (1, 4, 7, 1), 6, 4),
        ((2, 3, 10, 12), (1, 1, 4, 7), 6, 4),
    ],
)
def test_one_lit_pixel_reaches_the_encoder_in_its_place(shape, lit, channels, channel):
    policy = make_policy(obs=spaces.Box(0, 255, shape, np.uint8))
    obs, seen = np.zeros((1, *shape), np.uint8), []
    obs[0][lit] = 255
    policy.model.encoders[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    policy.compute_actions(obs)
    policy.compute_gradients(make_batch(policy, 1) | {"obs": obs})
    expected = torch.zeros(1, channels, 10, 12)
    expected[0, channel, 4, 7] = 1
    assert [tensor.equal(expected) for tensor in seen] == [True, True]


def test_images_stay_bytes_in_the_rollout():
    _, algorithm, _ = collect(env=lambda: Strict(spaces.Box(0, 255, (8, 8, 3), np.uint8), CHOICE))
    assert algorithm.rollout.batch["obs"].dtype == torch.uint8


def test_atari_trains_with_its_standard_preprocessing(train):
    sizes = "env.num_envs=2", "total_steps=32", "eval.max_steps=5"
    run = train("loss=a2c", "env=atari", *sizes)
    assert torchpolicy.load(run).observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
    assert result_of(run)["updates"] == 1


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.floats(-1e6, 1e6))
def test_the_normalizer_has_numpys_moments(counts, offset):
    rng, normalizer = np.random.default_rng(0), Normalizer(2)
    parts = [rng.normal(offset + index, 2, (count, 2)) for index, count in enumerate(counts)]
    for part in parts:
        normalizer.merge(normalizer.measure(torch.tensor(part)), len(part))
    np.testing.assert_allclose(normalizer.mean, np.concatenate(parts).mean(0), atol=1e-8)
    np.testing.assert_allclose(normalizer.var, np.concatenate(parts).var(0), atol=1e-6)
