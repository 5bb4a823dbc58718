"""What a run has done so far."""

from dataclasses import dataclass


@dataclass
class Record:
    """It is saved with each checkpoint, and ends up in result.json."""

    steps: int = 0  # env steps, or samples
    updates: int = 0
    eval_env_steps: int = 0
    resume_env_steps: int = 0
    eval_at_step: int | None = None
    eval_return_mean: float | None = None
    eval_return_std: float | None = None
    eval_episodes: int = 0
    eval_episodes_cut: int = 0  # of those, how many had not ended at `eval.max_steps`
    best_eval_return: float | None = None
    evaluations_since_best: int = 0
    stopped_by: str | None = None  # the setting or callback that ended it early
    train_seconds: float = 0.0  # collection, learning and logging
    wall_seconds: float = 0.0

    @property
    def rate(self) -> float:
        return self.steps / self.train_seconds if self.train_seconds else 0.0
