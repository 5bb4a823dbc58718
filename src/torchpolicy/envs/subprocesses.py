"""Gymnasium envs in other processes, which write what they return into shared memory."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from multiprocessing.connection import Connection
from typing import Any

import gymnasium
import numpy as np

from torchpolicy.config.schema import EnvConfig
from torchpolicy.envs.base import ANY_ROW, BatchedEnv, Endings
from torchpolicy.envs.sync import SyncEnvs
from torchpolicy.errors import UserError
from torchpolicy.processes import shared_arrays
from torchpolicy.processes.children import Child, close_all
from torchpolicy.seeding import seed_globals
from torchpolicy.spaces.leaves import Arrays

MAX_PROCESSES = 256


def _results(env: BatchedEnv) -> tuple[Arrays, Arrays]:
    """What every step writes, and what only the end of an episode does."""
    every = {k: x for k, x in env.frame.items() if k != "episode_start"} | env.info
    endings = {f"final.{name}": array for name, array in env.final.items()}
    endings |= {"terminated": env.terminated, "truncated": env.truncated}
    return every | {"rewards": env.rewards}, endings


def _named(part: slice) -> str:
    first, last = part.start, part.stop - 1
    return f"env {first}" if first == last else f"envs {first} to {last}"


class SubprocessEnvs(BatchedEnv):
    backend = "async"

    def __init__(
        self,
        name: str,
        make: Callable[[], gymnasium.Env],
        seeds: Sequence[int],
        config: EnvConfig,
        costly_steps: bool,
    ) -> None:
        count = min(int(config.processes or len(seeds)), len(seeds))
        if count > MAX_PROCESSES:
            raise UserError(
                f"env.backend=async allows up to {MAX_PROCESSES} processes.\nLower env.num_envs, "
                "or give each process several envs with env.processes=N."
            )
        bounds = [len(seeds) * index // count for index in range(count + 1)]
        self._parts = [slice(*pair) for pair in pairwise(bounds)]
        self._children: list[Child] = []
        try:
            for part in self._parts:
                serve = partial(_serve, name, make, part, seeds[part], config, costly_steps)
                self._children.append(Child(f"the process of {name} ({_named(part)})", serve))
            (spaces, self.time_limit), *_ = [child.receive() for child in self._children]
            super().__init__(name, spaces, len(seeds), config.action_masks)
            self._share()
            self._read()
        except BaseException:
            self.close()
            raise

    def describe(self, row: int) -> str:
        if row != self.waiting_for or row == ANY_ROW:
            return super().describe(row)
        return f"{self.name} ({_named(next(x for x in self._parts if row < x.stop))})"

    def _share(self, method: str | None = None, *arguments: Any) -> None:
        """Anew, after a `method` that changes the arrays."""
        for child in self._children:
            child.send(("share", (method, arguments)))
        self._every, self._endings = _results(self)
        self._shared = shared_arrays.share(self._every | self._endings, self._children)
        for child in self._children:
            child.receive()

    def _read(self) -> None:
        for name, array in self._every.items():
            array[...] = self._shared[name]

    def _call(self, method: str, arguments: Callable[[slice], tuple | None]) -> list[Any]:
        """`arguments` gives those for a process's rows, or None to leave it out."""
        called = []
        for child, part in zip(self._children, self._parts, strict=True):
            if (given := arguments(part)) is not None:
                child.send((method, given))
                called.append((child, part))
        results = []
        for child, part in called:
            self.waiting_for = part.start
            results.append(child.receive())
        self.waiting_for = None
        return results

    def _reset(self, seeds: Sequence[int]) -> None:
        self._call("reset", lambda part: (seeds[part],))
        self._read()

    def _step(self, actions: list[np.ndarray]) -> Endings:
        def arguments(part: slice) -> tuple | None:
            first, end = (bisect_left(self.active, row) for row in (part.start, part.stop))
            active = [row - part.start for row in self.active[first:end]]
            return ([array[part] for array in actions], active) if active else None

        endings = {row: x for each in self._call("step", arguments) for row, x in each.items()}
        self._read()
        if endings:
            for name, array in self._endings.items():
                array[[*endings]] = self._shared[name][[*endings]]
        return endings

    def watch(self, keys: list[str]) -> None:
        super().watch(keys)
        self._share("watch", keys)

    def keep_final_masks(self) -> None:
        super().keep_final_masks()
        self._share("keep_final_masks")

    def set_attr(self, name: str, value: Any) -> None:
        if refusals := [*filter(None, self._call("set_attr", lambda _: (name, value)))]:
            raise UserError(refusals[0])

    def _snapshot(self) -> Any:
        snapshots = self._call("_snapshot", lambda _: ())
        return None if None in snapshots else snapshots

    def _restore(self, snapshot: Any) -> bool:
        results = self._call("_restore", lambda part: (snapshot[self._parts.index(part)],))
        self._read()
        self.replayed_steps = sum(steps for _, steps, _ in results)
        self.not_restored = next((name for _, _, name in results if name), None)
        return all(restored for restored, _, _ in results)

    def close(self) -> None:
        close_all(self._children, patience=2 * max(x.stop - x.start for x in self._parts))


def _serve(
    name: str,
    make: Callable[[], gymnasium.Env],
    part: slice,
    seeds: Sequence[int],
    config: EnvConfig,
    costly_steps: bool,
    connection: Connection,
) -> None:
    seed_globals(seeds[0])
    if not isinstance(first := make(), gymnasium.Env):
        raise UserError(
            "env.backend=async needs single envs, not a vector or tensor env. Remove it."
        )
    envs = [first, *(make() for _ in seeds[1:])]
    env = SyncEnvs(name, envs, seeds, config.action_masks, costly_steps, part.start)
    try:
        result: Any = env.spaces, env.time_limit
        while True:
            connection.send(result)
            method, arguments = connection.recv()
            if method == "share":
                result = arguments[0] and getattr(env, arguments[0])(*arguments[1])
                shared, (every, endings) = shared_arrays.attach(connection), _results(env)
            else:
                result = _answer(env, method, arguments, config.log_info)
            for key, array in (every | endings if result else every).items():
                shared[key][part] = array
    finally:
        env.close()


def _answer(env: SyncEnvs, method: str, arguments: tuple, info_keys: list[str]) -> Any:
    if method == "step":
        actions, env.active = arguments
        return {
            env.first_row + each.row: {key: each.info[key] for key in info_keys if key in each.info}
            for each in env.step(actions)
        }
    if method == "_restore":
        return env._restore(*arguments), env.replayed_steps, env.not_restored
    try:
        return getattr(env, method)(*arguments)
    except Exception as error:
        if method != "set_attr":
            raise
        return str(error) if isinstance(error, UserError) else repr(error)
