"""From each released checkpoint format to the next. tests/released/ holds files of each."""

from typing import Any

Tree = dict[str, Any]


def _from_format_1(tree: Tree) -> None:
    config, training = tree["config"], tree.get("training", {})
    config["model"].setdefault("normalize_images", False)  # unbounded ones went in as they came
    is_clone = config["loss"]["algorithm"] == "bc"
    tree.setdefault("has_critic", not is_clone)
    tree.setdefault("updates", training.get("record", {}).get("updates", 0))
    if is_clone and training:
        training["default"] = "best"
    if gate := training.pop("gate", None):
        training["newest"] = gate["learner"]
        position = [gate[name] for name in ("bar", "tried_at", "released_at")]
        training["algorithm"]["gate"] = [tree["weights"], *position]
    if "replay" in (state := training.get("algorithm", {})):
        columns, weights = state["replay"]["columns"], state["dynamics"]["weights"]
        env = state["explorer"]["env"]
        state["episodes"] = [state["explorer"].pop("previous"), env["steps"] - env["started"]]
        weights["valid_range"] = weights.pop("walls")
        columns["rewards"] = columns.pop("reward")
        columns["truncated"] = columns.pop("ended") & ~columns["terminated"]


MIGRATIONS = {1: _from_format_1}
