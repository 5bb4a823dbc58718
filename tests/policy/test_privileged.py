import numpy as np
import pytest
import torch
from helpers import sample
from toys import Privileged

import torchpolicy
from torchpolicy import UserError

OPTIONS = "loss=a2c", "model.critic_only=[hint]"


@pytest.mark.parametrize("model", ["auto", "gru"])
def test_only_the_critic_sees_them(train, tmp_path, model):
    policy = torchpolicy.load(train(*OPTIONS, f"model={model}", env=Privileged))
    obs = sample(policy.observation_space, 5)
    actions, _, full = policy.compute_actions(obs)
    other = policy.compute_actions(obs | {"hint": -obs["hint"]})[2]
    without = policy.compute_actions({"seen": obs["seen"]})[2]
    assert (full["logits"] == other["logits"]).all() and (full["value"] != other["value"]).all()
    assert (full["logits"] == without["logits"]).all() and np.isnan(without["value"]).all()
    exported = torch.export.load(policy.export_model(tmp_path / "policy.pt2"))
    inputs = [node for node in exported.module().graph.nodes if node.op == "placeholder"]
    assert inputs[0].meta["val"].shape[1] == 1  # `seen`; then any state
    assert len(inputs) == (1 if model == "auto" else 2)
    if model == "auto":
        assert exported.module()(torch.tensor(obs["seen"])).tolist() == actions.tolist()


def test_an_actor_that_peeks_is_not_exported(train, tmp_path):
    policy = torchpolicy.load(train(*OPTIONS, "model._target_=toys.Peeking", env=Privileged))
    with pytest.raises(UserError, match="critic_only"):
        policy.export_model(tmp_path / "policy.pt2")


@pytest.mark.parametrize("keys", ["[hnit]", "[hint,seen]"])
def test_keys_that_cannot_work_are_refused(train, keys):
    with pytest.raises(UserError, match=r"critic_only.*\nIt has obs.hint, obs.seen"):
        train("loss=a2c", f"model.critic_only={keys}", env=Privileged)
