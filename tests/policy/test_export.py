import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from helpers import CHOICE, VECTOR, make_policy, sample
from toys import Strict

import torchpolicy
from torchpolicy import UserError, cli

TOLERANCE = {"atol": 1e-5, "rtol": 1e-5}


def exported(policy, path):
    """A function from inputs by name, in the file's order, to a list of outputs."""
    policy.export_model(path)
    if path.suffix == ".pt2":
        module = torch.export.load(path).module()

        def run(inputs):
            outputs = module(*map(torch.tensor, inputs.values()))
            return [x.numpy() for x in (outputs if isinstance(outputs, tuple) else [outputs])]

        return run
    session = onnxruntime.InferenceSession(path)
    return lambda inputs: session.run(None, inputs)


def scrambled(policy):
    """A new policy acts near zero, whatever it sees."""
    generator = torch.Generator().manual_seed(0)
    policy.updater.flat += 0.05 * torch.randn(len(policy.updater.flat), generator=generator)
    return policy


def test_the_command_exports_a_trained_normalizer(train, tmp_path):
    obs, action = spaces.Box(999, 1001, (2,), np.float64), spaces.Box(300, 500, (2,))
    run = train("loss=a2c", env=lambda: Strict(obs, action, lambda action: action[0]))
    cli.main(["export", str(run), "--output", str(tmp_path / "new/policy.onnx")])
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["policy.onnx"]
    session = onnxruntime.InferenceSession(tmp_path / "new/policy.onnx")
    for rows in (1, 7):
        batch = sample(obs, rows)
        expected = torchpolicy.load(run).compute_actions(batch)[0]
        np.testing.assert_allclose(
            session.run(["action"], {"obs": batch})[0], expected, **TOLERANCE
        )


@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
def test_recurrence_masks_dicts_images_and_hybrids_together(tmp_path, suffix):
    image = spaces.Box(0, 255, (2, 8, 9, 3), np.uint8)
    obs = spaces.Dict(camera=image, parts=spaces.Tuple([CHOICE, VECTOR]))
    action = spaces.Dict(
        move=spaces.Box(300, 500, (2,)), tool=spaces.MultiDiscrete([2, 3], start=[-1, 5])
    )
    options = "model=lstm", "model.prev_action=true", "model.prev_reward=true"
    policy = scrambled(make_policy(*options, obs=obs, action=action, masked=True))
    run = exported(policy, tmp_path / f"policy{suffix}")
    for rows in (1, 7):
        state = theirs = policy.get_initial_state(rows)
        for t in range(5):
            batch, previous = sample(obs, rows, seed=t), sample(action, rows, seed=t)
            mask, rewards = (
                np.tile([t % 2, 1, 1, 0, 1], (rows, 1)) > 0,
                np.full(rows, t, np.float32),
            )
            given = {"action_mask": mask, "prev_actions": previous, "prev_rewards": rewards}
            actions, state, _ = policy.compute_actions(batch, state, **given)
            inputs = {"obs.camera": batch["camera"]}
            inputs |= {f"obs.parts.{i}": part for i, part in enumerate(batch["parts"])}
            inputs |= {"action_mask": mask} | {f"prev_action.{k}": x for k, x in previous.items()}
            inputs |= {"prev_reward": rewards, "state_in_0": theirs[0], "state_in_1": theirs[1]}
            move, tool, *theirs = run(inputs)
            np.testing.assert_allclose(move, actions["move"], **TOLERANCE)
            np.testing.assert_array_equal(tool, actions["tool"])
            np.testing.assert_allclose(theirs, state, **TOLERANCE)


def test_a_shifted_discrete_action_with_its_mask_in_the_observation(tmp_path):
    obs = spaces.Dict(action_mask=spaces.MultiBinary(3), x=VECTOR)
    policy = make_policy("model=gru", obs=obs, action=spaces.Discrete(3, start=-1))
    inputs = {"obs.action_mask": np.eye(3, dtype=np.int8), "obs.x": sample(VECTOR, 3)}
    inputs["state_in_0"] = policy.get_initial_state(3)[0]
    assert exported(policy, tmp_path / "policy.onnx")(inputs)[0].tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    "action",
    [spaces.Box(0, 9, (2,), np.uint8), spaces.Box(-2, 5, (), np.float64), spaces.MultiBinary(2)],
)
def test_other_types_of_action(tmp_path, action):
    policy, obs = scrambled(make_policy(action=action)), sample(VECTOR, 5)
    actual, expected = (
        exported(policy, tmp_path / "a.onnx")({"obs": obs})[0],
        policy.compute_actions(obs)[0],
    )
    assert actual.dtype == action.dtype
    np.testing.assert_allclose(actual, expected, **TOLERANCE)


@pytest.mark.parametrize(
    ("model", "message"), [("PythonRandom", "differs from"), ("Branching", "cannot be exported")]
)
def test_a_wrong_export_is_not_written(tmp_path, model, message):
    policy = make_policy(f"model._target_=toys.{model}", action=spaces.Box(-np.inf, np.inf, (1,)))
    with pytest.raises(UserError, match=message):
        policy.export_model(tmp_path / "policy.pt2")
    assert not list(tmp_path.iterdir())


def test_a_pt2_file_does_not_run_the_critic(tmp_path):
    graph = torch.export.load(make_policy().export_model(tmp_path / "policy.pt2")).graph
    used = [node.name for node in graph.find_nodes(op="placeholder") if node.users]
    assert any("actor" in name for name in used) and not any("critic" in name for name in used)
