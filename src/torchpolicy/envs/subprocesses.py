"""Gymnasium envs, each in a process of its own."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np

from torchpolicy.envs.base import BatchedEnv, Endings
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import UserError
from torchpolicy.processes.children import Child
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
        costly_steps: bool,
    ) -> None:
        if len(seeds) > MAX_PROCESSES:
            raise UserError(f"env.backend=async allows env.num_envs up to {MAX_PROCESSES}.")
        self._children: list[Child] = []
        try:
            for row, seed in enumerate(seeds):
                serve = partial(_serve, name, make, row, seed, use_masks, info_keys, costly_steps)
                self._children.append(Child(f"the process of {name} (env {row})", serve))
            (spaces, self.time_limit), *_ = [child.receive() for child in self._children]
            super().__init__(name, spaces, len(seeds), use_masks)
            self._receive(self.active)
            self.waiting_for = None
        except BaseException:
            self.close()
            raise

    def _call(self, method: str, arguments: dict[int, tuple[Any, ...]]) -> list[Any]:
        for row, each in arguments.items():
            self._children[row].send((method, each))
        results, self.waiting_for = self._receive(arguments), None
        return results

    def _receive(self, rows: Iterable[int]) -> list[Any]:
        results, columns = [], self.frame | self.info
        for row in rows:
            self.waiting_for = row
            result, frame, self.rewards[row], ending = self._children[row].receive()
            for name, value in frame.items():
                columns[name][row] = value
            if ending is not None:
                self.terminated[row], self.truncated[row], final = ending
                for name, value in final.items():
                    self.final[name][row] = value[0]
            results.append(result)
        return results

    def _reset(self, seeds: Sequence[int]) -> None:
        self._call("reset", {row: ([seed],) for row, seed in enumerate(seeds)})

    def _step(self, actions: list[np.ndarray]) -> Endings:
        arguments = {row: ([array[row : row + 1] for array in actions],) for row in self.active}
        results = zip(self.active, self._call("step", dict(arguments)), strict=True)
        return {row: info for row, info in results if info is not None}

    def watch(self, keys: list[str]) -> None:
        super().watch(keys)
        self._call("watch", dict.fromkeys(self.active, (keys,)))

    def keep_final_masks(self) -> None:
        super().keep_final_masks()
        self._call("keep_final_masks", dict.fromkeys(self.active, ()))

    def set_attr(self, name: str, value: Any) -> None:
        if refusals := [
            *filter(None, self._call("set_attr", dict.fromkeys(self.active, (name, value))))
        ]:
            raise UserError(refusals[0])

    def _snapshot(self) -> Any:
        snapshots = self._call("_snapshot", dict.fromkeys(self.active, ()))
        return None if None in snapshots else snapshots

    def _restore(self, snapshot: Any) -> bool:
        results = self._call("_restore", {row: (each,) for row, each in enumerate(snapshot)})
        self.replayed_steps = sum(steps for _, steps, _ in results)
        self.not_restored = next((name for _, _, name in results if name), None)
        return all(restored for restored, _, _ in results)

    def close(self) -> None:
        for child in self._children:
            child.connection.close()  # all at once, so that they close their envs together
        for child in self._children:
            child.close(patience=2)


def _serve(
    name: str,
    make: Callable[[], gymnasium.Env],
    row: int,
    seed: int,
    use_masks: bool,
    info_keys: list[str],
    costly_steps: bool,
    connection: Connection,
) -> None:
    seed_globals(seed)
    if not isinstance(single := make(), gymnasium.Env):
        raise UserError(
            "env.backend=async needs single envs, not a vector or tensor env. Remove it."
        )
    env = SyncEnvs(name, [single], [seed], use_masks, costly_steps, first_row=row)
    shown = [key for key in env.frame if key in env.obs or key == MASK]
    try:
        connection.send((env.spaces, env.time_limit))
        method = ""
        result: Any = None
        while True:
            ending = None
            if method == "step" and not result:
                result = None
            elif method == "step":
                result = {key: result[0].info[key] for key in info_keys if key in result[0].info}
                ending = (env.terminated.item(), env.truncated.item(), env.final)
            frame = {key: env.frame[key][0] for key in shown} | {
                k: x[0] for k, x in env.info.items()
            }
            connection.send((result, frame, env.rewards.item(), ending))
            method, arguments = connection.recv()
            try:
                result = getattr(env, method)(*arguments)
            except Exception as error:
                if method != "set_attr":
                    raise
                result = str(error) if isinstance(error, UserError) else repr(error)
            if method == "_restore":
                result = result, env.replayed_steps, env.not_restored
    finally:
        env.close()
