from collections import Counter, deque

import numpy as np
import pytest
import torch
from helpers import collect

from torchpolicy import UserError
from torchpolicy.algorithms.on_policy import A2C
from torchpolicy.runs import checkpoints
from torchpolicy.runs.stateful import Attributes


class State:
    def __init__(self):
        self.counts, self.recent, self.rest = Counter(), deque(maxlen=2), None


def test_attributes_come_back_with_their_types(tmp_path):
    saved, loaded, names = State(), State(), ("counts", "recent", "rest")
    saved.counts.update([3, 3, (1, 2)]), saved.recent.extend([1.5, 2.5])
    saved.rest = {"seen": {(0, 1)}, "pair": (1, "a"), "mean": torch.ones(1)}
    checkpoints.write(tmp_path / "file", {"part": Attributes(saved, *names).state()})
    Attributes(loaded, *names).load_state(checkpoints.read(tmp_path / "file")["part"])
    assert repr(vars(loaded)) == repr(vars(saved))
    saved.rest = [object()]
    with pytest.raises(UserError, match="rest holds a object"):
        Attributes(saved, *names).state()
    with pytest.raises(UserError, match="text as its keys"):
        checkpoints.write(tmp_path / "file", {"counts": {3: 2}})


def test_a_second_learner_has_its_own_batch():
    _, algorithm, _ = collect("loss._target_=toys.reads_outcomes")
    batch = algorithm.rollout.batch
    first = algorithm.learner_on(batch)
    second = algorithm.learner_on(batch | {"rewards": batch["rewards"] * 7})
    rewards = [each.step(0).statistics[each.tags.index("r")] for each in (first, second, first)]
    assert (rewards, algorithm.updates) == ([1, 7, 1], 3)
    for rows in (np.ones(256, bool), []):
        with pytest.raises(UserError, match="rows must be one or more indices"):
            first.step(0, rows)


def test_a_second_rollout_has_its_own_episodes_and_is_saved():
    _, algorithm, _ = collect()
    (second := algorithm.new_rollout()).collect()
    assert not second.batch["obs"][:8].equal(algorithm.rollout.batch["obs"][:8])
    assert {"rollout", "rollout1"} <= algorithm.state().keys()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"advance": lambda self: None}, "Mine.advance does not add to self.steps"),
        ({"parts": lambda self: {"count": 3}}, "cannot hold count: int"),
        ({"parts": lambda self: {"ranks": Attributes(self)}}, "cannot hold ranks"),
    ],
)
def test_mistakes_are_named(train, monkeypatch, methods, message):
    monkeypatch.setattr("toys.Mine", type("Mine", (A2C,), methods), raising=False)
    with pytest.raises(UserError, match=message):
        train("loss=a2c", "loss.algorithm=toys.Mine")


def test_rows_may_be_a_tensor():
    gradients = []
    for rows in (np.arange(4), torch.arange(4)):
        _, algorithm, _ = collect("compile=false")
        learner = algorithm.learner_on(algorithm.rollout.batch, [rows])
        gradients.append(learner.step(0, rows + 2).flat)
    assert gradients[0].equal(gradients[1]) and gradients[0].any()
