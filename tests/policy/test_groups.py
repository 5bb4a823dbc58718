import copy

import numpy as np
import pytest
import torch
from helpers import make_batch, make_policy, result_of, same, weights
from toys import SignalAt

import torchpolicy
from torchpolicy import UserError

SGD = "optimizer=sgd", "optimizer.lr=0.1", "schedule=constant", "grad_clip=null"


def part(policy, name):
    return torch.cat([p.detach().flatten() for p in policy.model.get_submodule(name).parameters()])


def steps_of(policy, updates=1):
    """How far each update moves the actor and the critic."""
    batch, moves = make_batch(policy, 16), []
    for _ in range(updates):
        before = [part(policy, name) for name in ("actor", "critic")]
        policy.learn_on_batch(batch)
        moves.append([part(policy, "actor") - before[0], part(policy, "critic") - before[1]])
    return moves


def test_a_group_has_its_own_rate():
    ((actor, critic),) = steps_of(make_policy(*SGD))
    (moved,) = steps_of(make_policy(*SGD, "+groups.critic.lr=0.3"))
    torch.testing.assert_close(moved, [actor, 3 * critic])


def test_a_group_is_clipped_by_its_own_norm():
    ((actor, _),) = steps_of(make_policy(*SGD))
    (moved,) = steps_of(make_policy(*SGD, "+groups.critic.grad_clip=0.01"))
    assert moved[0].equal(actor)
    assert moved[1].norm().item() == pytest.approx(0.1 * 0.01, rel=1e-2)


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_a_group_that_is_not_due_stays_still(optimizer):
    moves = steps_of(make_policy(f"optimizer={optimizer}", "+groups.actor.every=3"), 4)
    assert [bool(actor.any()) for actor, _ in moves] == [True, False, False, True]
    assert all(critic.any() for _, critic in moves)


def test_a_target_trails_its_module_and_is_saved():
    policy = make_policy(*SGD, "+groups.critic.target_rate=0.25")
    start = part(policy, "critic")
    ((_, moved),) = steps_of(policy)
    for each in (policy, copy.deepcopy(policy)):
        target = torch.cat([p.flatten() for p in each.targets["critic"].parameters()])
        torch.testing.assert_close(target, start + 0.25 * moved)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+groups.critik.lr=1", "groups.critik is no trainable part.*\n.*critic"),
        ("+groups.critic.nonsense=1", "nonsense"),
        ("+groups.critic.betas=[2,3]", "refused its settings"),
        ("+groups.critic.every=0", "groups.critic.every=0 is not possible"),
    ],
)
def test_mistakes_are_named(train, override, message):
    with pytest.raises(UserError, match=message):
        train("loss=ppo", override)


TD = "loss._target_=toys.temporal_difference", "+groups.critic.target_rate=0.1"
TD += ("+groups.actor.every=2", "env.id=Pendulum-v1")


def test_targets_periods_and_noise_resume_exactly(train, tmp_path):
    options = (
        "loss=a2c",
        *TD,
        "rollout_length=4",
        "total_steps=320",
        "+hooks._target_=toys.SignalAt",
    )
    whole, run = train(*options), tmp_path / "stopped"
    SignalAt.countdown = 3
    with pytest.raises(KeyboardInterrupt):
        train(*options, f"hydra.run.dir={run}")
    assert result_of(run)["updates"] % 2
    torchpolicy.train([f"resume={run}"])
    assert same(weights(run), weights(whole))


def test_a3cs_workers_move_one_target(train):
    policy = torchpolicy.load(train(*TD, "workers=2", "total_steps=3000"))
    start = torchpolicy.TorchPolicy(policy.spaces, policy.config)
    target = torch.cat([p.flatten() for p in policy.targets["critic"].parameters()])
    assert not np.allclose(target, part(start, "critic"))
    assert not np.allclose(target, part(policy, "critic"))
