import gc
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import VECTOR, make_batch, make_policy, same, sample

import torchpolicy
from torchpolicy import UserError


@pytest.mark.parametrize("compile", ["false", "true"])
def test_learning_rate_follows_its_schedule(compile):
    schedule = "schedule=piecewise", "schedule.factors=[[0,1],[100,0]]"
    options = "optimizer=sgd", "optimizer.lr=0.5", "grad_clip=null", f"compile={compile}"
    policy = make_policy(*schedule, *options)
    batch = make_batch(policy, 16)
    before = [p.detach().numpy().copy() for p in policy.model.variables()]
    gradients, _ = policy.compute_gradients(batch)
    policy.learn_on_batch(batch, timestep=0)
    for old, gradient, new in zip(before, gradients, policy.model.variables(), strict=True):
        np.testing.assert_allclose(new.detach(), old - 0.5 * gradient, atol=1e-6)
    weights = policy.get_weights()
    policy.learn_on_batch(batch, timestep=100)
    assert same(weights, policy.get_weights())


def test_what_was_taken_does_not_change():
    policy = make_policy()
    batch = make_batch(policy, 8)
    for _ in range(110):  # until both paths reuse their buffers
        gradients, _ = policy.compute_gradients(batch)
        actions, _, extra = policy.compute_actions(batch["obs"])
    taken = [*policy.get_weights().values(), *gradients, actions, extra["value"]]
    copies = [array.copy() for array in taken]
    for seed in range(3):
        policy.learn_on_batch(make_batch(policy, 8, seed=seed + 1))
        policy.compute_actions(-batch["obs"])
    assert all(np.array_equal(array, copy) for array, copy in zip(taken, copies, strict=True))
    assert not np.array_equal(policy.compute_actions(batch["obs"])[2]["value"], extra["value"])


def test_two_halves_equal_learn_on_batch():
    whole, halves = make_policy(), make_policy()
    for seed in range(3):
        batch = make_batch(whole, 8, seed=seed)
        whole.learn_on_batch(batch)
        halves.apply_gradients(halves.compute_gradients(batch)[0])
    assert same(whole.get_weights(), halves.get_weights())
    assert not same(whole.get_weights(), make_policy().get_weights())


def test_wrong_gradients_and_weights_are_refused():
    policy = make_policy()
    weights = policy.get_weights()
    gradients, _ = policy.compute_gradients(make_batch(policy, 8))
    with pytest.raises(UserError, match="11 gradients for 12"):
        policy.apply_gradients(gradients[:-1])
    with pytest.raises(UserError, match=r"actor\.0\.weight has shape"):
        policy.apply_gradients([gradients[0].T, *gradients[1:]])
    with pytest.raises(UserError, match="not finite"):
        policy.apply_gradients([gradient * np.nan for gradient in gradients])
    with pytest.raises(UserError, match="has shape"):
        policy.set_weights(make_policy("model.hidden=[64,8]", "seed=1").get_weights())
    assert same(weights, policy.get_weights())


@pytest.mark.parametrize(
    "optimizer",
    [
        ["optimizer=adam"],
        ["optimizer=adamw"],
        ["optimizer=sgd", "optimizer.weight_decay=0.1"],
        ["optimizer._target_=torch.optim.Adafactor"],
    ],
)
def test_frozen_and_unused_parameters_do_not_move(optimizer):
    policy = make_policy("model._target_=toys.Odd", *optimizer)
    before = policy.get_weights()
    for seed in range(3):
        policy.learn_on_batch(make_batch(policy, 8, seed=seed))
    after = policy.get_weights()
    still = {k for k in before if k.startswith("model.") and np.array_equal(before[k], after[k])}
    assert still == {"model.body.bias", "model.unused.weight", "model.unused.bias"}


def test_freezing_after_training_has_begun():
    policy = make_policy()
    batch = make_batch(policy, 8)
    policy.learn_on_batch(batch)
    policy.model.actor.requires_grad_(False)
    before = policy.get_weights()
    policy.learn_on_batch(batch)
    moved = {k for k, array in policy.get_weights().items() if not np.array_equal(array, before[k])}
    assert moved == {name for name in before if name.startswith("model.critic")}


@pytest.mark.parametrize("name", ["adam", "adamw", "rmsprop", "sgd"])
def test_optimizers_step_as_torch_does(name):
    policy = make_policy(f"optimizer={name}", "optimizer.lr=0.01", "grad_clip=0.1")
    copies = [p.detach().clone().requires_grad_() for p in policy.model.variables()]
    section = policy.config.optimizer
    stock = getattr(torch.optim, section.target.split(".")[-1])(copies, 0.01, **section.options)
    for seed in range(3):
        gradients, _ = policy.compute_gradients(make_batch(policy, 8, seed=seed))
        policy.apply_gradients(gradients)
        for copy, gradient in zip(copies, gradients, strict=True):
            copy.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(copies, 0.1)
        stock.step()
    for copy, parameter in zip(copies, policy.model.variables(), strict=True):
        torch.testing.assert_close(parameter, copy, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("model", ["Regularized", "Odd"])
def test_each_name_maps_to_its_own_parameter(model):
    model = make_policy(f"model._target_=toys.{model}").model
    named = model.variables(as_dict=True)
    assert all(parameter is model.get_parameter(name) for name, parameter in named.items())
    assert len({id(parameter) for parameter in named.values()}) == len(model.variables())
    trainable = model.trainable_variables(as_dict=True)
    assert list(trainable) == [name for name in named if named[name].requires_grad]


def test_the_norm_is_logged_before_clipping():
    policy = make_policy("grad_clip=1", "optimizer=sgd", "optimizer.lr=1")
    gradients = [np.zeros(p.shape) for p in policy.model.trainable_variables()]
    gradients[0].flat[0], gradients[1].flat[0] = 30, 40
    before = policy.updater.flat.clone()
    assert policy.apply_gradients(gradients)["grad/global_norm"] == pytest.approx(50)
    assert (policy.updater.flat - before).norm().item() == pytest.approx(1)


@pytest.mark.parametrize("loss", ["a2c", "ppo"])
def test_a_repeated_batch_gives_the_same_loss_and_gradients(loss):
    policy = make_policy(f"loss={loss}", "loss.normalize_advantages=false", "loss.entropy_coeff=1")
    batch = make_batch(policy, 8)
    once, statistics = policy.compute_gradients(batch)
    twice, again = policy.compute_gradients({k: np.concatenate([x, x]) for k, x in batch.items()})
    assert again == pytest.approx(statistics, abs=1e-6)
    for first, second in zip(once, twice, strict=True):
        np.testing.assert_allclose(first, second, atol=1e-6)


@pytest.mark.parametrize("convert", [np.float32, np.float16, torch.tensor])
def test_batches_of_any_float_width(convert):
    policy = make_policy(action=VECTOR)
    batch = make_batch(policy, 8)
    converted = {name: convert(array) for name, array in batch.items()}
    expected = policy.compute_gradients(batch)[1]
    assert policy.compute_gradients(converted)[1] == pytest.approx(expected, abs=1e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": np.zeros((8, 4))}, r"obs has shape \(8, 4\)"),
        ({"actions": np.full(8, 3)}, "outside Discrete"),
        ({"actions": np.full(8, 0.5)}, "fractions"),
        ({"advantages": np.zeros(7)}, "advantages has shape"),
        ({"returns": np.full(8, np.nan)}, "returns holds NaN in row 0"),
        ({"logp": None}, "logp"),
    ],
)
def test_bad_batches_are_refused(change, message):
    policy = make_policy()
    batch = {k: x for k, x in (make_batch(policy, 8) | change).items() if x is not None}
    with pytest.raises(UserError, match=message):
        policy.learn_on_batch(batch)


def test_an_observation_without_a_batch_axis_is_refused():
    with pytest.raises(UserError, match=r"obs\[None\]"):
        make_policy().compute_actions(np.zeros(3))


def test_acting_is_deterministic_with_dropout_and_batch_norm():
    policy = make_policy("model._target_=toys.Regularized", action=VECTOR)
    policy.learn_on_batch(make_batch(policy, 8))
    weights, obs = policy.get_weights(), sample(VECTOR, 4)
    first = policy.compute_actions(obs)[0]
    assert all(np.array_equal(policy.compute_actions(obs)[0], first) for _ in range(5))
    np.testing.assert_allclose(policy.compute_actions(obs[:1])[0], first[:1], atol=1e-6)
    assert same(weights, policy.get_weights())


def test_exploring_samples_from_the_distribution():
    policy = make_policy()
    with torch.no_grad():
        policy.model.actor[-1].weight.zero_()
        policy.model.actor[-1].bias.copy_(torch.tensor([0.1, 0.2, 0.7]).log())
    actions, _, extra = policy.compute_actions(sample(VECTOR, 20_000), explore=True)
    assert np.bincount(actions) / 20_000 == pytest.approx([0.1, 0.2, 0.7], abs=0.03)
    np.testing.assert_allclose(np.exp(extra["logp"]), np.array([0.1, 0.2, 0.7])[actions], 1e-5)


@pytest.mark.parametrize("model", ["mlp", "lstm"])
def test_previous_actions_reach_the_model(model):
    policy = make_policy(f"model={model}", "model.prev_action=true", "model.prev_reward=true")

    def values(actions, reward=0.0):
        obs, rewards = np.ones((len(actions), 3)), [reward] * len(actions)
        return policy.compute_actions(obs, prev_actions=actions, prev_rewards=rewards)[2]["value"]

    assert values([0]) != values([1])
    assert values([0]) != values([0], reward=1.0)
    np.testing.assert_allclose(values([0, 1]), [*values([0]), *values([1])], atol=1e-6)


@pytest.mark.parametrize("log_std", [-100, 100])
def test_extreme_log_std_stays_finite(log_std):
    policy = make_policy(f"model.init_log_std={log_std}", action=spaces.Box(-np.inf, np.inf, (2,)))
    batch = make_batch(policy, 8)
    actions, _, extra = policy.compute_actions(batch["obs"], explore=True)
    assert np.isfinite([*actions.ravel(), *extra["logp"]]).all()
    assert np.isfinite(list(policy.learn_on_batch(batch).values())).all()


@pytest.mark.parametrize("compile", ["auto", "false"])
def test_many_updates_keep_no_graph_and_no_tensors(compile):
    policy = make_policy(f"compile={compile}")
    batch = make_batch(policy, 8)

    def live_tensors(updates):
        for _ in range(updates):
            policy.learn_on_batch(batch)
        gc.collect()
        return [item for item in gc.get_objects() if type(item) is torch.Tensor]

    before = {id(tensor): tensor for tensor in live_tensors(110)}
    new = [tensor for tensor in live_tensors(200) if id(tensor) not in before]
    assert len(new) < 5
    assert all(tensor.grad_fn is None for tensor in [*new, *policy.network.buffers()])


def test_threads_do_not_see_each_others_data():
    policy = make_policy(action=VECTOR)
    batches = [sample(VECTOR, 2, seed=seed) for seed in range(4)]
    expected = [policy.compute_actions(obs)[0] for obs in batches]

    def act(index):
        calls = (policy.compute_actions(batches[index])[0] for _ in range(300))
        return all(np.array_equal(actions, expected[index]) for actions in calls)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(act, range(4)))


def test_hooks_add_to_gradients_and_outputs():
    policy = make_policy("+hooks._target_=toys.Silencer")
    before = policy.get_weights()
    policy.learn_on_batch(make_batch(policy, 8))
    after = policy.get_weights()
    assert np.array_equal(before["model.actor.0.weight"], after["model.actor.0.weight"])
    assert not np.array_equal(before["model.critic.0.weight"], after["model.critic.0.weight"])
    assert policy.compute_actions(np.zeros((1, 3)), timestep=7)[2]["later"] == [7]


@pytest.mark.parametrize("name", ["folder", "policy.safetensors"])
def test_an_exported_checkpoint_goes_on_learning_the_same(tmp_path, name):
    policy = make_policy()
    batch = make_batch(policy, 8)
    policy.learn_on_batch(batch)
    policy.export_checkpoint(tmp_path / name)
    loaded = torchpolicy.load(tmp_path / name)
    for each in (policy, loaded):
        each.learn_on_batch(batch)
    assert same(policy.get_weights(), loaded.get_weights())


def test_a_deep_copy_is_independent():
    policy = make_policy()
    copied = deepcopy(policy)
    policy.learn_on_batch(make_batch(policy, 8))
    assert same(copied.get_weights(), make_policy().get_weights())


@pytest.mark.parametrize(("actions", "rewards"), [([7], [0.0]), ([0], [np.nan])])
def test_impossible_previous_steps_are_refused(actions, rewards):
    policy = make_policy("model.prev_action=true", "model.prev_reward=true")
    with pytest.raises(UserError, match="prev_"):
        policy.compute_actions(np.ones((1, 3)), prev_actions=actions, prev_rewards=rewards)
