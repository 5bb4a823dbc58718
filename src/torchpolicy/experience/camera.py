"""Renders a policy's episodes."""

import io
import os
import sys
from collections.abc import Callable
from functools import cached_property

import numpy as np
from PIL import Image

from torchpolicy.devices import CPU
from torchpolicy.envs.factory import explained
from torchpolicy.envs.source import EnvSource
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import UserError
from torchpolicy.experience.evaluation import Evaluator, episode_seed
from torchpolicy.policy.batches import to_numpy
from torchpolicy.policy.policy import TorchPolicy
from torchpolicy.processes.signals import StopRequest
from torchpolicy.runs.video import GifWriter
from torchpolicy.seeding import own_global_streams

CLIP_STEPS, CLIP_PIXELS = 500, 256  # a clip in TensorBoard should stay small


class Camera:
    def __init__(
        self, policy: TorchPolicy, source: EnvSource, seed: int, shares: bool = False
    ) -> None:
        """If it `shares` training's env, it films evaluation's batch of that."""
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        self._policy, self._seed, self._shares = policy, seed, shares
        refusal = UserError(
            f"{source.factory.name} cannot be filmed: that needs a Gymnasium env with "
            "render_mode='rgb_array'."
        )
        with own_global_streams(seed, CPU):
            try:
                self._env = source.training_env if self._shares else source.rendering()()
            except UserError as error:
                raise refusal if isinstance(error.__cause__, TypeError) else error from None
            if self._env is None or getattr(self._env, "render_mode", None) != "rgb_array":
                raise refusal
            self.fps: float = self._env.metadata.get("render_fps") or 30
            self._render = self._env.render
            if self._shares:
                self._batch = source.batches[0]
            else:
                seeds, masks = [episode_seed(seed, 0)], source.config.action_masks
                self._batch = SyncEnvs(source.factory.name, [self._env], seeds, masks)
                source.batches.append(self._batch)
            self._frame()  # fails now, rather than at the first evaluation

    @cached_property
    def evaluator(self) -> Evaluator:
        """Not sooner: it binds to the weights' memory, which A3C moves at its start."""
        return Evaluator(self._policy, self._batch, self._seed)

    def film(
        self, episodes: int, add: Callable[[np.ndarray], None], max_steps: int | None = None
    ) -> None:
        self.evaluator.run(
            episodes,
            StopRequest(),
            max_steps=max_steps,
            each_step=lambda: add(self._frame()),
            all_episodes=True,
        )

    def clip(self) -> tuple[bytes, int, int]:
        """The start of one episode as a GIF, with its width and height."""
        file = io.BytesIO()
        writer = GifWriter(file, self.fps, CLIP_PIXELS)
        self.film(1, writer.add, CLIP_STEPS)
        writer.close()
        return file.getvalue(), *Image.open(file).size

    def _frame(self) -> np.ndarray:
        with explained(f"rendering {self._batch.name}"):
            picture = self._render()
        frame = np.empty(0) if picture is None else to_numpy("the rendered frame", picture)
        if frame.ndim != 3 or frame.shape[2] not in (3, 4):
            raise UserError(f"{self._batch.name} cannot be filmed: render() gave no RGB image.")
        if frame.dtype != np.uint8:
            in_unit_range = frame.dtype.kind in "bf" and frame.max() < 2  # allows for overshoot
            frame = (frame * (255.0 if in_unit_range else 1.0)).round().clip(0, 255)
        return np.ascontiguousarray(frame[..., :3], dtype=np.uint8)

    def close(self) -> None:
        if not self._shares:
            self._batch.close()
