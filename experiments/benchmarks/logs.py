"""Writes the datasets of the offline benchmark. Arguments: ENV FOLDER; or ENV RUN ROWS, for that
run's own steps."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
from worlds import proportional

import torchpolicy

ROWS, LANES = 200_000, 10
MEDIOCRE = {"Hopper-v5": 1400, "HalfCheetah-v5": 2500}  # SAC is stopped at this return
Act = Callable[[np.ndarray, float], np.ndarray]  # of observations, and the share that is logged


def log(env_id: str, act: Act, file: Path, rows: int = ROWS) -> None:
    envs, lanes = [gym.make(env_id) for _ in range(LANES)], [[] for _ in range(LANES)]
    obs = np.array([env.reset(seed=1000 + seed)[0] for seed, env in enumerate(envs)])
    for t in range(length := rows // LANES):
        for row, (env, action) in enumerate(zip(envs, act(obs, t / length), strict=True)):
            following, reward, ends, is_cut, _ = env.step(action)
            is_cut = (is_cut or t == length - 1) and not ends
            lanes[row].append((obs[row].copy(), action, reward, following, ends, is_cut))
            obs[row] = env.reset()[0] if ends or is_cut else following
    names = "observations", "actions", "rewards", "next_observations", "terminals", "timeouts"
    columns = map(np.array, zip(*(step for lane in lanes for step in lane), strict=True))
    np.savez(file, **dict(zip(names, columns, strict=True)))


class Snapshots(torchpolicy.Callback):
    def __init__(self) -> None:
        self.weights: list[dict] = []

    def on_start(self, run) -> None:
        self.weights.append(run.policy.get_weights())

    def on_evaluation(self, run, metrics) -> None:
        self.on_start(run)


def of_sac(env_id: str) -> dict[str, Act]:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"loss": "sac", "env.id": env_id, "seed": 1000, "hydra.run.dir": folder}
        settings |= {"eval.every": 2500, "eval.episodes": 5, "eval.stop_at": MEDIOCRE[env_id]}
        policy = torchpolicy.load(
            torchpolicy.train(settings, callbacks=[kept := Snapshots()], quiet=True)
        )
    rng, loaded = np.random.default_rng(0), [None]

    def act(obs: np.ndarray, index: int, noise: float) -> np.ndarray:
        if loaded != [index]:
            loaded[0] = index
            policy.set_weights(kept.weights[index])
        actions = policy.compute_actions(obs, explore=False)[0]
        return np.clip(actions + rng.normal(0, noise, actions.shape), -1, 1).astype(np.float32)

    return {
        "mediocre": lambda obs, _: act(obs, -1, 0.2),
        "mixed": lambda obs, share: act(obs, int(share * len(kept.weights)), 0.2),
        "narrow": lambda obs, _: act(obs, -1, 0),
    }


def of_a_controller() -> dict[str, Act]:
    rng = np.random.default_rng(0)

    def act(obs: np.ndarray, gain: float, noise: float) -> np.ndarray:
        actions = proportional(obs, gain)
        return np.clip(actions + rng.normal(0, noise, actions.shape), 0, 100).astype(np.float32)

    return {
        "mediocre": lambda obs, _: act(obs, 0.5, 10),
        "mixed": lambda obs, share: act(obs, share, 40 - 30 * share),
        "narrow": lambda obs, _: act(obs, 0.5, 0),
    }


if __name__ == "__main__":
    env_id, folder = sys.argv[1], Path(sys.argv[2])
    if sys.argv[3:]:
        decide, file = torchpolicy.load(folder).compute_actions, folder / "demonstrations.npz"
        log(env_id, lambda obs, _: decide(obs)[0], file, int(sys.argv[3]))
    else:
        for kind, act in (of_sac(env_id) if env_id in MEDIOCRE else of_a_controller()).items():
            log(env_id, act, folder / f"{kind}.npz", ROWS // 4 if kind == "narrow" else ROWS)
    print(folder)
