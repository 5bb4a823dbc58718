"""Times PPO on CartPole with the env and the learner in one JAX program. Prints JSON last.

Arguments: WORKLOAD STEPS
"""

import json
import sys
import time
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import optax
from workloads import GPU_WORKLOADS, TENSOR_WORKLOADS, Workload

OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(3e-4, eps=1e-5))


def new_mlp(key, outputs: int, gain: float) -> list:
    shapes = list(pairwise((4, 64, 64, outputs)))
    layers = zip(jax.random.split(key, 3), shapes, (2**0.5, 2**0.5, gain), strict=True)
    orthogonal = jax.nn.initializers.orthogonal
    return [(orthogonal(scale)(k, shape), jnp.zeros(shape[1])) for k, shape, scale in layers]


def mlp(layers: list, x):
    for weight, bias in layers[:-1]:
        x = jnp.tanh(x @ weight + bias)
    return x @ layers[-1][0] + layers[-1][1]


def judge(weights: dict, obs) -> tuple:
    """The log-probability of each action, and the value."""
    return jax.nn.log_softmax(mlp(weights["actor"], obs)), mlp(weights["critic"], obs)[:, 0]


def first_states(key, count: int):
    return (jax.random.uniform(key, (count, 4)) - 0.5) / 10


def moved(obs, right):
    """The equations of Barto et al. 1983, with Gymnasium's constants."""
    mass, pole_mass, half_length = 1.1, 0.1, 0.5
    speed, tilt, spin = obs[:, 1], obs[:, 2], obs[:, 3]
    sine, cosine, moment = jnp.sin(tilt), jnp.cos(tilt), pole_mass * half_length
    thrust = (jnp.where(right, 10.0, -10.0) + moment * spin * spin * sine) / mass
    inertia = half_length * (4 / 3 - pole_mass * cosine * cosine / mass)
    turning = (9.8 * sine - thrust * cosine) / inertia
    return (
        obs
        + jnp.column_stack((speed, thrust - moment * turning * cosine / mass, spin, turning)) / 50
    )


def play(weights: dict, envs: dict, key) -> tuple[dict, dict]:
    choice, restart = jax.random.split(key)
    logps, value = judge(weights, envs["obs"])
    right = jax.random.uniform(choice, value.shape) < jnp.exp(logps[:, 1])
    obs, length = moved(envs["obs"], right), envs["length"] + 1
    alive = (jnp.abs(obs[:, 0]) <= 2.4) & (jnp.abs(obs[:, 2]) <= jnp.pi / 15) & (length < 500)
    logp = jnp.where(right, logps[:, 1], logps[:, 0])
    row = {"obs": envs["obs"], "right": right, "logp": logp, "value": value, "alive": alive}
    obs = jnp.where(alive[:, None], obs, first_states(restart, len(obs)))
    return {"obs": obs, "length": length * alive}, row


def lambda_return(later, row: dict) -> tuple:
    """Rewards are scaled to 0.01, since nothing normalises the values."""
    target = 0.01 + 0.99 * row["alive"] * later
    return 0.95 * target + 0.05 * row["value"], target


def ppo_loss(weights: dict, rows: dict):
    logps, value = judge(weights, rows["obs"])
    gain = jax.nn.standardize(rows["target"] - rows["value"])
    odds = jnp.exp(jnp.where(rows["right"], logps[:, 1], logps[:, 0]) - rows["logp"])
    policy = jnp.maximum(-gain * odds, -gain * jnp.clip(odds, 0.8, 1.2))
    return jnp.mean(policy + optax.l2_loss(value, rows["target"]))


def descend(batch: dict, learner: tuple, indices) -> tuple:
    weights, moments = learner
    gradient = jax.grad(ppo_loss)(weights, {name: x[indices] for name, x in batch.items()})
    change, moments = OPTIMIZER.update(gradient, moments)
    return (optax.apply_updates(weights, change), moments), ()


def iterate(work: Workload, run: tuple, key) -> tuple:
    (learner, envs), (playing, shuffling) = run, jax.random.split(key)
    keys = jax.random.split(playing, work.rollout_length)
    envs, steps = jax.lax.scan(partial(play, learner[0]), envs, keys)
    _, bootstrap = judge(learner[0], envs["obs"])
    steps["target"] = jax.lax.scan(lambda_return, bootstrap, steps, reverse=True)[1]
    batch = {name: jax.lax.collapse(x, 0, 2) for name, x in steps.items()}
    orders = [
        jax.random.permutation(k, work.rollout_size)
        for k in jax.random.split(shuffling, work.epochs)
    ]
    minibatches = jnp.stack(orders).reshape(-1, work.minibatch_size)
    learner, _ = jax.lax.scan(partial(descend, batch), learner, minibatches)
    return (learner, envs), jnp.mean(~steps["alive"])


def train(name: str, steps: str) -> dict:
    work = (TENSOR_WORKLOADS | GPU_WORKLOADS)[name]
    actor, critic, starts, rest = jax.random.split(jax.random.key(0), 4)
    weights = {"actor": new_mlp(actor, 2, 0.01), "critic": new_mlp(critic, 1, 1.0)}
    envs = {"obs": first_states(starts, work.num_envs), "length": jnp.zeros(work.num_envs, int)}
    keys = jax.random.split(rest, int(steps) // work.rollout_size)
    arguments = ((weights, OPTIMIZER.init(weights)), envs), keys
    program = jax.jit(partial(jax.lax.scan, partial(iterate, work))).lower(*arguments).compile()
    jax.block_until_ready(program(*arguments))  # the first call is slower
    began = time.perf_counter()
    endings = program(*arguments)[1].block_until_ready()
    return {
        "steps_per_second": len(keys) * work.rollout_size / (time.perf_counter() - began),
        "episode_length": 1 / endings[len(endings) // 2 :].mean().item(),  # shows that it learns
        "device": jax.default_backend(),
    }


if __name__ == "__main__":
    print(json.dumps(train(*sys.argv[1:])))
