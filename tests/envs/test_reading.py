"""What an env returns is read exactly, or refused by name."""

from decimal import Decimal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import collect, result_of
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image
from tensor_toys import TensorCounter
from toys import Coin, Counter, Masked, Scripted

from torchpolicy import UserError, cli
from torchpolicy.envs.sync import SyncEnvs

SHAPES = st.sampled_from([(), (1,), (3,), (1, 3), (2, 3), (3, 2), (6,)])
DTYPES = st.sampled_from(["bool", "uint8", "int8", "int64", "float16", "float32", "float64"])
FORMS = st.sampled_from([np.array, np.ndarray.tolist, torch.tensor, lambda x: x[()]])
JUNK = st.sampled_from([None, "1", b"1", {}, [[1], [1, 2]], 1j, [None], 10**400, object()])
SPACES = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 1, shape, dtype), SHAPES, DTYPES),
    st.sampled_from([spaces.Discrete(3), spaces.MultiDiscrete([2, 3, 4]), spaces.MultiBinary(3)]),
)


@st.composite
def outputs(draw):
    space = draw(SPACES)
    field = draw(st.sampled_from(["observation"] * 3 + ["reward", "terminated", "action_mask"]))
    wanted = {"observation": space.shape, "action_mask": (3,)}.get(field, ())
    shape, dtype = draw(st.sampled_from([wanted, wanted, draw(SHAPES)])), draw(DTYPES)
    elements = draw(st.sampled_from([None, st.integers(0, 1).map(np.dtype(dtype).type)]))
    array = draw(arrays.arrays(dtype, shape, elements=elements))
    is_junk = draw(st.integers(0, 9)) == 9
    return space, field, wanted, *((None, draw(JUNK)) if is_junk else (array, draw(FORMS)(array)))


def fits(array, shape, space, field):
    if array is None or np.squeeze(array).shape != np.squeeze(np.empty(shape)).shape:
        return False
    values = array.ravel().tolist()
    if field == "reward" or (field == "observation" and space.dtype.kind == "f"):
        return np.isfinite(array.astype(float if field == "reward" else space.dtype)).all()
    if field != "observation" or space.dtype == bool:
        return set(values) <= {0, 1} and (field != "action_mask" or any(values))
    limits = np.iinfo(space.dtype)
    if not all(np.isfinite(x) and x == int(x) and limits.min <= x <= limits.max for x in values):
        return False
    if array.dtype.kind == "f" and max(map(abs, values)) >= 2**53:
        return False
    return isinstance(space, spaces.Box) or space.contains(array.reshape(shape).astype(space.dtype))


@pytest.mark.filterwarnings("ignore:overflow")
@settings(max_examples=1500)
@given(outputs(), st.integers(1, 2))
def test_any_output_is_read_exactly_or_refused_by_name(output, count):
    space, field, shape, array, value = output
    envs = [Scripted(space, None, None)] * (count - 1) + [Scripted(space, field, value)]
    batch = SyncEnvs("Scripted", envs, range(count), use_masks=True)
    batch.step([np.zeros(count, int)])
    if not fits(array, shape, space, field):
        where = rf"Scripted \(env {count - 1}\) returned .*{field} at step 2\b"
        with pytest.raises(UserError, match=where):
            batch.step([np.zeros(count, int)])
        return
    batch.step([np.zeros(count, int)])
    stored = {"reward": batch.rewards, "terminated": batch.terminated, **batch.frame}
    actual = stored["obs" if field == "observation" else field][-1]
    expected = array.astype(actual.dtype) if actual.dtype.kind == "f" else array
    assert actual.ravel().tolist() == expected.ravel().tolist()


MISREAD = {
    "fractions": (spaces.Box(0, 255, (2,), np.uint8), "observation", [0.5, 0.25], "no fractions"),
    "nan": (spaces.Box(0, 9, (1,), np.int64), "observation", [np.nan], "NaN"),
    "turned": (spaces.Box(0, 1, (5, 12)), "observation", np.zeros((12, 5)), r"says \(5, 12\)"),
    "additive": (spaces.Box(0, 1, (1,)), "action_mask", [0, 0, -np.inf], "holds flags"),
}


@pytest.mark.parametrize("backend", ["sync", "async", "vector"])
@pytest.mark.parametrize("case", MISREAD)
def test_every_backend_names_the_env_step_and_field(case, backend):
    space, field, value, cause = MISREAD[case]
    make = partial(Scripted, space, field, value)

    class Batched(gym.vector.VectorEnv):
        """Passes the values on as they are, which Gymnasium's own would not."""

        num_envs, metadata = 1, {"autoreset_mode": AutoresetMode.SAME_STEP}
        single_observation_space, single_action_space = space, Scripted.action_space

        def reset(self, *, seed=None, options=None):
            self.inner = make()
            obs, info = self.inner.reset()
            return [obs], {"action_mask": [info["action_mask"]]}

        def step(self, actions):
            *outcome, info = self.inner.step(actions[0])
            return *([x] for x in outcome), {"action_mask": [info["action_mask"]]}

    options = "env.num_envs=1", f"env.backend={backend.replace('vector', 'auto')}"
    with pytest.raises(UserError, match=rf"\(env 0\).* {field} at step 2\b.*{cause}"):
        collect(*options, env=Batched if backend == "vector" else make)


def test_a_mask_in_the_observation_holds_flags():
    class Additive(Masked):
        def show(self):
            return {"x": np.zeros(2), "action_mask": np.float32([0, 0, 0, 0, -1e9])}, {}

    def make():
        env = Additive("obs")
        env.observation_space["action_mask"] = spaces.Box(-1e9, 0, (5,))
        return env

    with pytest.raises(UserError, match=r"action_mask at step 0.*holds flags"):
        collect(env=make)


def test_a_tensor_env_cannot_overflow_its_space():
    class Overflowing(TensorCounter):
        observation_space = spaces.Box(0, 255, (1,), np.uint8)

        def observe(self, state):
            return 200 * state.long()

    with pytest.raises(UserError, match=r"\(env 0\).* observation at step 2\b"):
        collect(env=Overflowing)


def prices(coin, rng):
    table = rng.normal(5000, 1, (10, 30, 8))
    table[:, :15] += 20 * coin
    return table


COINS = {
    "prices": {"space": spaces.Box(-np.inf, np.inf, (10, 30, 8)), "show": prices},
    "tiny": {"show": lambda coin, _: 1e-10 * np.float32([coin, 1 - coin])},
    "constant": {"show": lambda coin, _: np.float32([coin, 0.1e6])},
    "tensors": {"show": lambda x, _: torch.tensor([x, 1.0 - x], requires_grad=True)},
    "objects": {"show": lambda x, _: np.array([x, 1.0 - x], object), "pay": Decimal},
    "tensor reward": {"pay": lambda won: torch.tensor([float(won)])},
}


@pytest.mark.parametrize("case", COINS)
def test_the_coin_is_seen_in_any_form(train, case):
    options = "loss=ppo", "rollout_length=16", "epochs=4", "total_steps=2048", "threads=1"
    assert result_of(train(*options, env=partial(Coin, **COINS[case])))["eval_return_mean"] == 10


@pytest.mark.parametrize("loss", ["a2c", "ppo"])
def test_the_rewards_units_change_nothing(train, loss):
    def make(scale):
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: reward * scale)

    options = f"loss={loss}", "rollout_length=16", "total_steps=1280", "eval.episodes=5"
    scales = 1, 2**-24, 2**24  # powers of two, which round alike
    returns = [
        result_of(train(*options, env=partial(make, x)))["eval_return_mean"] / x for x in scales
    ]
    assert returns[0] > 50 and len(set(returns)) == 1


@pytest.mark.parametrize(
    "overrides",
    [
        "loss=ppo rollout_length=8 env.id=Pendulum-v1 model=lstm model.prev_reward=true",
        "loss=a2c env.id=Taxi-v4",
        "loss=a3c workers=1",
        "loss=dyna total_steps=20 dynamics.updates=2 imagination.iterations=1 exploration=random",
    ],
)
def test_torchs_default_type_may_be_float64(train, overrides):
    torch.set_default_dtype(torch.float64)
    try:
        result = result_of(train(*overrides.split()))
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert (result["status"], result["update_mode"]) == ("finished", "traced")


OLD = {
    "four values": ("step", lambda self, action: ([0], 0, False, {}), "Split `done`"),
    "no seed": ("reset", lambda self: ([0], {}), "must take seed and options"),
    "no info": ("reset", lambda self, **_: np.zeros(1), r"must return \(observation, info\)"),
    "info is None": ("step", lambda self, action: ([0], 0, False, False, None), "not a dict"),
}


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("case", OLD)
def test_an_old_interface_gets_a_short_error(case, wrapped):
    method, code, fix = OLD[case]
    kind = type("Mine", (Counter,), {method: code, "__module__": "mine"})
    spec = gym.envs.registration.EnvSpec("Mine-v0", kind, max_episode_steps=9)
    with pytest.raises(UserError, match=rf"(?s)^Mine\.{method} .*{fix}") as caught:
        collect(env=partial(gym.make, spec) if wrapped else kind)
    assert len(str(caught.value).splitlines()) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: AsyncVectorEnv([Counter], shared_memory=False), "SAME_STEP"),
        (lambda: gym.wrappers.vector.NormalizeReward(SyncVectorEnv([Counter])), "NormalizeReward"),
        (
            lambda: SyncVectorEnv([lambda: gym.wrappers.NormalizeReward(Counter())]),
            "NormalizeReward",
        ),
        (lambda: AsyncVectorEnv([lambda: gym.wrappers.NormalizeReward(Counter())]), "NormalizeR"),
        (lambda: gym.wrappers.NormalizeReward(Counter()), "NormalizeReward"),
        (lambda: gym.wrappers.NormalizeObservation(Counter()), "NormalizeObservation"),
    ],
)
def test_envs_that_would_give_wrong_numbers_are_refused(make, message):
    with pytest.raises(UserError, match=message):
        collect(env=make)


class Grey(Counter):
    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def render(self):
        return np.full((8, 8, 3), 0.5)


def test_a_picture_in_floats_is_filmed(train, tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Grey-v0", gym.envs.registration.EnvSpec("Grey-v0", Grey))
    run = train("loss=a2c", "env.id=Grey-v0", "env.num_envs=1", "eval.video=true")
    cli.main(["evaluate", str(run), f"--video={tmp_path}/a.gif"])
    assert Image.open(tmp_path / "a.gif").convert("RGB").getpixel((0, 0)) == (128, 128, 128)
