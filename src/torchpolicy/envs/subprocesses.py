"""Gymnasium envs, each in a process of its own."""

import signal
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np

from torchpolicy.envs.base import BatchedEnv, Endings
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import UserError
from torchpolicy.processes import Child
from torchpolicy.seeding import seed_globals
from torchpolicy.spaces.masks import MASK

MAX_PROCESSES = 256


class SubprocessEnvs(BatchedEnv):
    backend = "async"

    def __init__(
        self,
        name: str,
        make: Callable[[], gymnasium.Env],
        seeds: Sequence[int],
        use_masks: bool,
        info_keys: list[str],
        dear_steps: bool,
    ) -> None:
        if len(seeds) > MAX_PROCESSES:
            raise UserError(f"env.backend=async allows env.num_envs up to {MAX_PROCESSES}.")
        self._children: list[Child] = []
        self._answered = True
        try:
            for row, seed in enumerate(seeds):
                serve = partial(_serve, name, make, seed, use_masks, info_keys, dear_steps)
                self._children.append(Child(f"the process of {name} (env {row})", serve))
            spaces, *_ = [child.receive() for child in self._children]
            super().__init__(name, spaces, len(seeds), use_masks)
            self._receive(self.active)
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        self._answered = False
        for row, each in arguments.items():
            self._children[row].send((method, each))
        results, self._answered = self._receive(arguments), True
        return results

    def _receive(self, rows: Iterable[int]) -> list[Any]:
        results = []
        for row in rows:
            result, frame, self.rewards[row], ending = self._children[row].receive()
            for name, value in frame.items():
                self.frame[name][row] = value
            if ending is not None:
                self.terminated[row], self.truncated[row], final = ending
                for name, value in final.items():
                    self.final[name][row] = value[0]
            results.append(result)
        return results

    def _reset(self, seeds: Sequence[int]) -> None:
        self._call("_reset", {row: ([seed],) for row, seed in enumerate(seeds)})

    def _step(self, actions: list[np.ndarray]) -> Endings:
        arguments = {row: ([array[row : row + 1] for array in actions],) for row in self.active}
        results = zip(self.active, self._call("_step", dict(arguments)), strict=True)
        return {row: endings[0] for row, endings in results if endings}

    def _snapshot(self) -> Any:
        if not self._answered:  # a step failed or was cut short, and the run is being salvaged
            return None
        snapshots = self._call("_snapshot", dict.fromkeys(self.active, ()))
        return None if None in snapshots else snapshots

    def _restore(self, snapshot: Any) -> bool:
        results = self._call("_restore", {row: (each,) for row, each in enumerate(snapshot)})
        self.replayed_steps = sum(steps for _, steps in results)
        return all(restored for restored, _ in results)

    def close(self) -> None:
        for child in self._children:
            child.connection.close()  # all at once, so that they close their envs together
        for child in self._children:
            child.close(patience=2)


def _serve(
    name: str,
    make: Callable[[], gymnasium.Env],
    seed: int,
    use_masks: bool,
    info_keys: list[str],
    dear_steps: bool,
    connection: Connection,
) -> None:
    # A scheduler signals every process of a job, and the parent needs this env to save the run.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    seed_globals(seed)
    if not isinstance(single := make(), gymnasium.Env):
        raise UserError(
            "env.backend=async needs single envs, not a vector or tensor env. Remove it."
        )
    env = SyncEnvs(name, [single], [seed], use_masks, dear_steps)
    shown = [key for key in env.frame if key in env.obs or key == MASK]
    try:
        connection.send(env.spaces)
        method, result = "", None
        while True:
            ending = None
            if method == "_step" and result:
                result = {0: {key: result[0][key] for key in info_keys if key in result[0]}}
                ending = (env.terminated.item(), env.truncated.item(), env.final)
            frame = {key: env.frame[key][0] for key in shown}
            connection.send((result, frame, env.rewards.item(), ending))
            method, arguments = connection.recv()
            result = getattr(env, method)(*arguments)
            result = (result, env.replayed_steps) if method == "_restore" else result
    finally:
        env.close()
