import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchpolicy import UserError
from torchpolicy.experience.hindsight import Hindsight
from torchpolicy.experience.ring import Places, Ring
from torchpolicy.runs import checkpoints


def ring_for(steps, capacity):
    frame = {k: x[0] for k, x in steps.items() if k.startswith("obs")}
    return Ring("replay", frame, {"action": steps["action"][0]}, capacity, 10**4)


def episodes(*endings):
    """One env. Each step's observation, action and reward are its number, from 1."""
    numbers = np.arange(1, len(endings) + 1, dtype=np.float32)
    ended = np.array([each != "-" for each in endings])
    steps = {"obs": numbers, "next_obs": np.where(ended, -numbers, numbers + 1)}
    steps |= {"action": numbers, "rewards": numbers, "episode_start": np.roll(ended, 1)}
    steps["terminated"] = np.array([each == "end" for each in endings])
    return {name: column[:, None] for name, column in steps.items()}


def everything(ring, n_step, gamma):
    batch = ring.gather(ring.draw(np.random.default_rng(0), 3000), n_step, gamma)
    names = "action", "rewards", "n_steps", "next_obs", "terminated"
    return {int(x[0]): x[1:] for x in zip(*(batch[k].tolist() for k in names), strict=True)}


def test_three_step_returns_by_hand_across_endings_time_limits_and_the_seam():
    steps = episodes("-", "-", "-", "end", "-", "limit", "-", "-", "-", "-")
    # By step: the rewards at gamma 0.5, how many, the observation after them, and `terminated`.
    expected = {
        1: (1 + 2 / 2 + 3 / 4, 3, 4, False),
        2: (2 + 3 / 2 + 4 / 4, 3, -4, True),
        3: (3 + 4 / 2, 2, -4, True),
        4: (4, 1, -4, True),
        5: (5 + 6 / 2, 2, -6, False),
        6: (6, 1, -6, False),
        7: (7 + 8 / 2 + 9 / 4, 3, 10, False),
        8: (8 + 9 / 2 + 10 / 4, 3, 11, False),
        9: (9 + 10 / 2, 2, 11, False),
        10: (10, 1, 11, False),
    }
    (whole := ring_for(steps, 100)).add(steps)
    assert everything(whole, 3, 0.5) == expected
    (short := ring_for(steps, 9)).add(steps)  # steps 8 and 9 are at its two ends
    assert everything(short, 3, 0.5) == {k: x for k, x in expected.items() if k >= 4}


def random_steps(rng, count, envs, stacks):
    """`action` numbers each step. Images are true stacks until step `stacks`."""
    ended = rng.random((count, envs)) < 0.2
    following = rng.integers(256, size=(count, envs, 3, 2, 2), dtype=np.uint8)
    obs = rng.integers(256, size=following.shape, dtype=np.uint8)
    for t in range(count):
        if t:
            obs[t][~ended[t - 1]] = following[t - 1][~ended[t - 1]]
        if t < stacks:
            following[t, :, :-1] = obs[t, :, 1:]
    steps = {"obs": obs, "next_obs": following, "terminated": ended & (rng.random(envs) < 0.5)}
    steps |= {"episode_start": np.roll(ended, 1, 0), "rewards": rng.random((count, envs), "f")}
    return steps | {"action": np.arange(count * envs).reshape(count, envs)}, ended


@settings(max_examples=60)
@given(*map(st.integers, (0, 1, 12, 12, 1, 1, 0), (99, 3, 90, 90, 30, 4, 80)))
def test_any_draw_is_what_a_list_of_the_steps_gives_also_after_a_resume(
    tmp_path_factory, seed, envs, length, resumed_length, chunk, n_step, stacks
):
    rng, file = np.random.default_rng(seed), tmp_path_factory.mktemp("ring") / "latest"
    steps, ended = random_steps(rng, 60, envs, stacks)
    ring = ring_for(steps, length * envs)
    for first in range(0, 60, chunk):
        ring.add({name: x[first : first + chunk] for name, x in steps.items()})
        if first <= 30 < first + chunk:
            checkpoints.write(file, {"replay": ring.state()})
            ring = ring_for(steps, resumed_length * envs)
            ring.load_state(checkpoints.read(file, whole=True)["replay"])
    places = ring.draw(rng, 100)
    batch, later = ring.gather(places, n_step, 0.9), ring.later_in_episode(rng, places)
    for row, (t, env) in enumerate(divmod(number, envs) for number in batch["action"]):
        end = next(u for u in range(t, 60) if ended[u, env] or u == 59)
        last = min(t + n_step - 1, end)
        rewards = steps["rewards"][t : last + 1, env]
        assert batch["rewards"][row] == pytest.approx(rewards @ 0.9 ** np.arange(len(rewards)))
        assert batch["terminated"][row] == steps["terminated"][last, env]
        assert np.array_equal(batch["obs"][row], steps["obs"][t, env])
        assert np.array_equal(batch["next_obs"][row], steps["next_obs"][last, env])
        future = steps["next_obs"][t : end + 1, env] == ring.read("obs", later)[row]
        assert future.all((1, 2, 3)).any()


def test_a_stack_keeps_each_frame_once_and_other_images_each_observation():
    for stacks, frames in ((60, 1), (0, 3)):
        steps, _ = random_steps(np.random.default_rng(0), 60, 1, stacks)
        (ring := ring_for(steps, 200)).add(steps)
        assert ring.state().tree["columns"]["obs"].nbytes == len(ring) * frames * 4


def test_recency_favours_the_newer_steps():
    (ring := ring_for(steps := episodes(*"-" * 100), 200)).add(steps)
    for recency, mean in ((1, 1 / 2), (3, 3 / 4)):
        drawn = ring.draw(np.random.default_rng(0), 20_000, recency).positions
        assert drawn.mean() == pytest.approx(100 * mean, abs=1)


def test_a_replay_that_cannot_fit_is_refused_at_once():
    frame = {"obs": np.zeros((1, 1000, 1000, 3), np.uint8)}
    with pytest.raises(UserError, match=r"Set replay\.capacity=\d+"):
        Ring("replay", frame, {}, 10**6, 10**6)


@pytest.mark.parametrize("takes_batches", [True, False])
def test_hindsight_pays_and_ends_for_the_new_goal_and_keeps_a_fall(takes_batches):
    def compute_reward(achieved, desired, info):
        same = achieved == desired
        return (same.all(-1) if takes_batches else bool(same.all())) - 1.0

    # The first episode reaches its goal, 3. The second falls at 12.
    places = np.array([[0, 1, 2, 10, 11], [1, 2, 3, 11, 12]], np.float32)[..., None, None]
    goals = np.full_like(places[0], 3)
    steps = {"obs.achieved_goal": places[0], "next_obs.achieved_goal": places[1]}
    steps |= {"obs.desired_goal": goals, "next_obs.desired_goal": goals, "action": goals}
    steps["rewards"] = np.array([[-1], [-1], [0], [-1], [-1]], np.float32)
    steps["terminated"] = np.array([[0], [0], [1], [0], [1]], bool)
    steps["episode_start"] = np.roll(steps["terminated"], 1)
    (ring := ring_for(steps, 100)).add(steps)

    class Env:
        pass

    Env.compute_reward = staticmethod(compute_reward)
    hindsight, rng = Hindsight(Env().__getattribute__, goals[0], None), np.random.default_rng(0)
    hindsight.check(steps)
    batch = hindsight.relabel(ring, Places(*ring.draw(rng, 500)), rng)
    names = "next_obs.achieved_goal", "obs.desired_goal", "rewards", "terminated"
    assert set(zip(*(batch[name].ravel().tolist() for name in names), strict=True)) == {
        *((1, 1, 0, True), (1, 2, -1, False), (1, 3, -1, False), (2, 2, 0, True)),
        *((2, 3, -1, False), (3, 3, 0, True), (11, 11, 0, True), (11, 12, -1, False)),
        (12, 12, 0, True),
    }
    with pytest.raises(UserError, match="reward was -2, but compute_reward gives -1"):
        hindsight.check(steps | {"rewards": 2 * steps["rewards"]})
