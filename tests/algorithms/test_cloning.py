import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from helpers import result_of, same, sample, scalars
from toys import SignalAt, Strict

import torchpolicy
from torchpolicy import UserError

RNG = np.random.default_rng(0)
OBS = RNG.uniform(-1, 1, (400, 2)).astype(np.float32)
ENDS = np.arange(400) % 20 == 19


def test_a_uniform_policy_over_four_actions(train, save):
    source = save(obs=np.zeros((64, 2)), acts=np.arange(64) % 4)
    run = train("loss=bc", source, "epochs=1", "data.validation_ratio=0")
    assert scalars(run)["loss/total"] == [(64, pytest.approx(np.log(4)))]
    result = result_of(run)
    assert (result["samples"], result["updates"], result["env_steps"]) == (64, 1, 0)
    assert result["samples_per_second"] > 0


@pytest.mark.parametrize("action", [450, 500])
def test_a_constant_action_in_a_box_far_from_zero(train, save, action):
    def env():
        return Strict(action_space=spaces.Box(300, 500, (1,)))

    source = save(obs=OBS, acts=np.full(400, action), dones=ENDS)
    run = train("loss=bc", source, "epochs=null", env=env)
    assert torchpolicy.load(run).compute_actions(OBS)[0] == pytest.approx(action, abs=1)
    assert all(np.isfinite(value) for _, value in scalars(run)["loss/total"])


def test_hybrid_actions_from_images_with_no_env(train, save, tmp_path):
    images, lit = np.zeros((400, 8, 8, 3), np.uint8), RNG.integers(3, size=400)
    images[np.arange(400), 2, 5, lit] = 255
    arrays = {"obs": images, "acts.tool": lit - 1, "acts.push": 0.4 * lit[:, None] - 0.3}
    run = train("loss=bc", save(**arrays, dones=ENDS), "epochs=40", "minibatch_size=64")
    logged = scalars(run)
    assert {"grad/global_norm", "model/var_norm", "validation/loss"} < set(logged)
    assert logged["validation/accuracy"][-1][1] == 1
    assert logged["validation/action_error"][-1][1] < 0.05
    session = onnxruntime.InferenceSession(torchpolicy.load(run).export_model(tmp_path / "a.onnx"))
    assert session.run(["action.tool"], {"obs": images})[0].tolist() == (lit - 1).tolist()


def test_it_stops_early_keeps_the_best_and_never_trains_on_held_out_episodes(train, save):
    obs, noise = RNG.normal(size=(400, 30)), RNG.integers(2, size=400)
    options = "epochs=100", "data.validation_ratio=0.5", "data.patience=20", "optimizer.lr=0.01"
    run = train("loss=bc", save(obs=obs, acts=noise, dones=ENDS), *options)
    result, losses = result_of(run), [value for _, value in scalars(run)["validation/loss"]]
    assert result["epochs"] == result["best_epoch"] + 20 < 100
    assert result["validation_loss"] == pytest.approx(min(losses))
    latest = torchpolicy.load(run, "latest")
    right = (latest.compute_actions(obs)[0] == noise).reshape(20, 20).mean(axis=1)
    held_out = right < 0.9  # what was trained on has been memorised
    assert held_out.sum() == 10
    assert latest.network.normalizers["obs"].count == 200

    rows = held_out.repeat(20)
    batch = {"obs": obs[rows], "actions": noise[rows]}
    best = torchpolicy.load(run).compute_gradients(batch)[1]["loss/total"]
    assert best == pytest.approx(min(losses), abs=1e-5)


def cues(episodes=60):
    """The first observation gives the sign that every action of the episode repeats."""
    lengths, signs = RNG.integers(3, 12, episodes), RNG.integers(2, size=episodes)
    starts = np.concatenate([np.arange(length) == 0 for length in lengths])
    acts = signs.repeat(lengths)
    return {"obs": (starts * (2.0 * acts - 1))[:, None], "acts": acts, "episode_starts": starts}


def test_a_recurrent_clone_remembers_across_windows(train, save):
    options = "loss=bc", save(**cues()), "epochs=30", "minibatch_size=32"
    runs = train(*options, "model=lstm", "model.sequence_length=4"), train(*options)
    remembering, forgetful = (scalars(run)["validation/accuracy"][-1][1] for run in runs)
    assert remembering == 1
    assert forgetful < 0.95


@pytest.mark.parametrize("model", [["model=mlp"], ["model=gru", "model.sequence_length=4"]])
def test_stopping_in_an_epoch_does_not_change_the_weights(train, save, tmp_path, model):
    arrays = cues()
    options = "loss=bc", save(**arrays), "epochs=4", "minibatch_size=32", *model
    whole, run = train(*options), tmp_path / "stop"
    SignalAt.countdown = 17
    with pytest.raises(KeyboardInterrupt):
        train(*options, "+hooks._target_=toys.SignalAt", f"hydra.run.dir={run}")
    with pytest.raises(UserError, match="dataset has changed"):
        torchpolicy.train([f"resume={run}", save(**arrays | {"acts": 1 - arrays["acts"]})])
    with pytest.raises(UserError, match="dataset has changed"):
        starts = np.roll(arrays["episode_starts"], 1)
        torchpolicy.train([f"resume={run}", save(**arrays | {"episode_starts": starts})])
    torchpolicy.train([f"resume={run}"])
    for which in ("latest", "best"):
        assert same(*(torchpolicy.load(each, which).get_weights() for each in (run, whole)))
    torchpolicy.train([f"resume={run}", "epochs=6"])
    assert result_of(run)["epochs"] == 6


def test_a_clone_stopped_before_any_validation_loads_its_newest_weights(train, save, tmp_path):
    SignalAt.countdown, options = 3, ["+hooks._target_=toys.SignalAt", "minibatch_size=8"]
    with pytest.raises(KeyboardInterrupt):
        train("loss=bc", save(**cues()), "compile=false", *options)
    assert same(*(torchpolicy.load(tmp_path / "run0", x).get_weights() for x in (None, "latest")))


def test_fine_tuning_inherits_the_clones_env_settings_and_model(train, save):
    env = "env.id=Pendulum-v1", "compile=false"
    source = save(obs=np.zeros((400, 3)), acts=np.zeros(400))
    clone = train("loss=bc", source, *env, "+env.kwargs.g=2.0", "model=gru")
    tuned = torchpolicy.load(train("loss=a2c", f"init_from={clone}", *env))
    assert (tuned.config.env.kwargs, tuned.is_recurrent()) == ({"g": 2.0}, True)


def test_a_demonstration_that_its_mask_forbids_is_refused(train, save):
    masks = np.ones((400, 2), bool)
    masks[123, 1] = False
    with pytest.raises(UserError, match="acts in row 123"):
        train("loss=bc", save(obs=OBS, acts=np.ones(400), action_mask=masks))


@pytest.mark.parametrize("loss", ["ppo", "a3c"])
def test_fine_tuning_first_trains_the_critic_alone(train, save, loss):
    obs = sample(spaces.Box(-1, 1, (3,)), 400)
    source = save(obs=obs, acts=obs[:, :1], dones=ENDS)
    clone = train("loss=bc", source, "env.id=Pendulum-v1", "epochs=200", "optimizer.lr=0.01")
    options = f"loss={loss}", f"init_from={clone}", "rollout_length=16", "total_steps=1024"
    options += ("fine_tune.trial_episodes=0", "compile=false")
    options += ("workers=1",) * (loss == "a3c")
    before = torchpolicy.load(clone)
    assert before.get_weights()["model.action_distribution.parts.0.log_std"] < np.log(0.2)

    warmed = torchpolicy.load(train(*options, "fine_tune.critic_steps=9999"))
    (actions, _, extra), (old_actions, _, old_extra) = (
        p.compute_actions(obs) for p in (warmed, before)
    )
    assert np.array_equal(actions, old_actions)
    assert extra["value"].mean() < old_extra["value"].mean() - 10
    std = np.exp(warmed.get_weights()["model.action_distribution.parts.0.log_std"])
    assert std == pytest.approx([warmed.config.fine_tune.min_std])
    assert not np.array_equal(
        torchpolicy.load(train(*options)).compute_actions(obs)[0], old_actions
    )


def test_a_clone_made_with_no_env_can_be_fine_tuned_on_one(train, save):
    clone = train("loss=bc", save(obs=RNG.normal(size=(400, 4)), acts=OBS[:, 0] > 0))
    with pytest.raises(UserError, match=r"Add env\.id"):
        train("loss=a2c", f"init_from={clone}")
    tuned = train("loss=a2c", f"init_from={clone}", "env.id=CartPole-v1")
    assert result_of(tuned)["eval_return_mean"] > 0


def test_fine_tuning_does_not_release_weights_that_fall_behind_the_clone(train, save):
    source = save(obs=np.ones((50, 1)), acts=np.zeros(50, int))
    clone = train("loss=bc", source, "env.id=toys:Brittle-v0", "compile=false")
    wrecking = "loss=a2c", "loss._target_=toys.prefers_one", f"init_from={clone}", "optimizer.lr=1"
    options = *wrecking, "total_steps=800", "eval.every=200", "rollout_length=5", "compile=false"
    run = train(*options)
    logged = scalars(run)
    trials = [value for _, value in logged["fine_tune/trial_return"]]
    assert (len(trials), trials[0], trials[-1]) == (21, 5, 0)
    assert [value for _, value in logged["eval/return"]] == [5] * 4
    assert torchpolicy.load(run).compute_actions([[1]])[0] == 0
    assert result_of(run)["eval_env_steps"] == 5 * (21 * 3 + 4 * 2)
    torchpolicy.train([f"resume={run}", "total_steps=840", "optimizer.lr=0"])
    assert scalars(run)["fine_tune/trial_return"][-1] == (840, 0)  # the learner's own weights
    assert result_of(train(*options, "fine_tune.trial_episodes=0"))["eval_return_mean"] == 0
