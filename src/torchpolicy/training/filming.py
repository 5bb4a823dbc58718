"""Renders a policy's episodes."""

import io
import os
import sys
from collections.abc import Callable
from functools import cached_property

import numpy as np
from PIL import Image

from torchpolicy.envs.factory import explained
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import UserError
from torchpolicy.policy import TorchPolicy
from torchpolicy.runs.video import GifWriter
from torchpolicy.training.evaluation import Evaluator, episode_seed
from torchpolicy.training.signals import StopRequest

CLIP_STEPS, CLIP_PIXELS = 500, 256  # a clip in TensorBoard should stay small


class Camera:
    def __init__(self, policy: TorchPolicy, source: EnvSource, seed: int) -> None:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        name = source.factory.name
        refusal = UserError(
            f"{name} cannot be filmed: that needs a Gymnasium env with render_mode='rgb_array'."
        )
        try:
            self._env = source.factory(**({"render_mode": "rgb_array"} if source.config.id else {}))
        except UserError as error:
            raise refusal if isinstance(error.__cause__, TypeError) else error from None
        if getattr(self._env, "render_mode", None) != "rgb_array":
            raise refusal
        self.fps: float = self._env.metadata.get("render_fps") or 30
        self._batch = SyncEnvs(
            name, [self._env], [episode_seed(seed, 0)], source.config.action_masks
        )
        self._frame()  # fails now, rather than at the first evaluation
        self._policy, self._seed = policy, seed

    @cached_property
    def evaluator(self) -> Evaluator:
        """Not sooner: it binds to the weights' memory, which A3C moves at its start."""
        return Evaluator(self._policy, self._batch, self._seed)

    def film(self, episodes: int, max_steps: int, add: Callable[[np.ndarray], None]) -> None:
        self.evaluator.run(episodes, max_steps, StopRequest(), lambda: add(self._frame()))

    def clip(self) -> tuple[bytes, int, int]:
        """The start of one episode as a GIF, with its width and height."""
        file = io.BytesIO()
        writer = GifWriter(file, self.fps, CLIP_PIXELS)
        self.film(1, CLIP_STEPS, writer.add)
        writer.close()
        return file.getvalue(), *Image.open(file).size

    def _frame(self) -> np.ndarray:
        with explained(f"rendering {self._batch.name}"):
            frame = np.asarray(self._env.render())
        if frame.ndim != 3 or frame.shape[2] not in (3, 4):
            raise UserError(f"{self._batch.name} cannot be filmed: render() gave no RGB image.")
        return np.ascontiguousarray(frame[..., :3], dtype=np.uint8)

    def close(self) -> None:
        self._batch.close()
