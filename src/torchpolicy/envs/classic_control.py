"""Gymnasium's classic control tasks in torch, with the same equations, constants and starts."""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium.envs import classic_control as originals
from torch import Tensor

from torchpolicy.envs.tensor_env import TensorEnv

Outcome = tuple[Tensor, Tensor, Tensor]
_TRACK = "min_position", "max_position", "max_speed", "goal_position", "goal_velocity"


class Classic(TensorEnv):
    original: type[gymnasium.Env]
    first_states: tuple[list[float], list[float]]  # uniform between these
    all_states: tuple[list[float], list[float]]  # the box in which it is compared with the original
    constants: tuple[str, ...]  # taken from the original by name, so that a callback can set them

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        original = self.original(**arguments)
        for name in self.constants:
            setattr(self, name, getattr(original, name))
        self.observation_space = original.observation_space
        self.action_space = original.action_space

    def reset(self, rng: np.random.Generator, count: int) -> np.ndarray:
        low, high = np.array(self.first_states)[..., None]
        return (low + (high - low) * rng.random((len(low), count))).T


class CartPole(Classic):
    """Barto, Sutton and Anderson 1983. The state is the observation."""

    original = originals.CartPoleEnv
    first_states = [-0.05] * 4, [0.05] * 4
    all_states = [-3.0, -3.0, -0.3, -3.0], [3.0, 3.0, 0.3, 3.0]
    pays_from = 16
    constants = (
        *("gravity", "masspole", "total_mass", "length", "polemass_length", "force_mag", "tau"),
        *("x_threshold", "theta_threshold_radians"),
    )

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        super().__init__()
        self._pays_to_live = not sutton_barto_reward

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        env: Any = self
        _, speed, angle, spin = state.unbind(1)
        cos, sin, lever = angle.cos(), angle.sin(), env.polemass_length / env.total_mass
        force, pole = 2 * env.force_mag / env.total_mass, env.length * env.masspole / env.total_mass
        push = (action.to(state.dtype) - 0.5) * force + lever * spin.square() * sin
        torque = (env.gravity * sin - cos * push) / (env.length * 4 / 3 - pole * cos.square())
        rates = torch.stack([speed, push - lever * torque * cos, spin, torque], 1)
        state = state + env.tau * rates
        is_out = state[:, 0].abs() > env.x_threshold
        fallen = is_out | (state[:, 2].abs() > env.theta_threshold_radians)
        return state, torch.ones_like(angle) if self._pays_to_live else -fallen.float(), fallen


class Pendulum(Classic):
    """The state is the angle from upright, and its rate."""

    original = originals.PendulumEnv
    first_states = [-math.pi, -1.0], [math.pi, 1.0]
    all_states = [-math.pi, -8.0], [math.pi, 8.0]

    constants = "g", "m", "l", "dt", "max_speed", "max_torque"

    def __init__(self, g: float = 10.0) -> None:
        super().__init__(g=g)

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        env: Any = self
        (angle, spin), torque = state.unbind(1), action[:, 0].clamp(-env.max_torque, env.max_torque)
        cost = angle.square() + 0.1 * spin.square() + 0.001 * torque.square()
        gain = 1.5 * env.g / env.l * angle.sin() + 3 / (env.m * env.l**2) * torque
        spin = (spin + env.dt * gain).clamp(-env.max_speed, env.max_speed)
        state = torch.stack([_wrapped(angle + env.dt * spin), spin], 1)
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)


class Acrobot(Classic):
    """Sutton and Barto's. The state is the angles of the shoulder and elbow, and their rates."""

    original = originals.AcrobotEnv
    first_states = [-0.1] * 4, [0.1] * 4
    all_states = [-math.pi, -math.pi, -10.0, -20.0], [math.pi, math.pi, 10.0, 20.0]
    constants = (
        *("dt", "MAX_VEL_1", "MAX_VEL_2", "LINK_LENGTH_1", "LINK_MASS_1", "LINK_MASS_2"),
        *("LINK_COM_POS_1", "LINK_COM_POS_2", "LINK_MOI"),
    )

    def __init__(self) -> None:
        super().__init__()

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        env: Any = self
        torque, seconds = action.to(state.dtype) - 1, env.dt
        slopes = [self._rates(state, torque)]  # one Runge-Kutta step
        for share in (0.5, 0.5, 1.0):
            slopes.append(self._rates(state + seconds * share * slopes[-1], torque))
        state = state + seconds / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        shoulder, elbow, shoulder_spin, elbow_spin = state.unbind(1)
        raised = shoulder.cos() + (shoulder + elbow).cos() < -1
        shoulder_spin = shoulder_spin.clamp(-env.MAX_VEL_1, env.MAX_VEL_1)
        elbow_spin = elbow_spin.clamp(-env.MAX_VEL_2, env.MAX_VEL_2)
        state = torch.stack([_wrapped(shoulder), _wrapped(elbow), shoulder_spin, elbow_spin], 1)
        return state, raised.float() - 1, raised

    def _rates(self, state: Tensor, torque: Tensor) -> Tensor:
        env: Any = self
        upper_mass, mass, length = env.LINK_MASS_1, env.LINK_MASS_2, env.LINK_LENGTH_1
        upper_center, center = env.LINK_COM_POS_1, env.LINK_COM_POS_2
        lever, own = mass * length * center, mass * center**2 + env.LINK_MOI
        straight = upper_mass * upper_center**2 + env.LINK_MOI + mass * length**2 + own
        shoulder, elbow, shoulder_spin, elbow_spin = state.unbind(1)
        cos, swing = lever * elbow.cos(), lever * elbow.sin()
        inertia, coupling = straight + 2 * cos, own + cos
        lower = 9.8 * mass * center * (shoulder + elbow).sin()
        upper = 9.8 * (upper_mass * upper_center + mass * length) * shoulder.sin() + lower
        upper = upper - swing * elbow_spin * (elbow_spin + 2 * shoulder_spin)
        share = coupling / inertia
        force = torque + share * upper - swing * shoulder_spin.square() - lower
        elbow_gain = force / (own - share * coupling)
        shoulder_gain = -(coupling * elbow_gain + upper) / inertia
        return torch.stack([shoulder_spin, elbow_spin, shoulder_gain, elbow_gain], 1)

    def observe(self, state: Tensor) -> Tensor:
        shoulder, elbow, *spins = state.unbind(1)
        return torch.stack([shoulder.cos(), shoulder.sin(), elbow.cos(), elbow.sin(), *spins], 1)


class MountainCar(Classic):
    """Moore 1990. The state is the observation."""

    original: type[gymnasium.Env] = originals.MountainCarEnv
    first_states = [-0.6, 0.0], [-0.4, 0.0]
    all_states = [-1.2, -0.07], [0.6, 0.07]

    constants: tuple[str, ...] = (*_TRACK, "force", "gravity")
    force: float
    gravity = 0.0025

    def __init__(self, goal_velocity: float = 0) -> None:
        super().__init__(goal_velocity=goal_velocity)

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        state, arrived = self._drive(state, self.force * (action.to(state.dtype) - 1))
        return state, -torch.ones_like(state[:, 0]), arrived

    def _drive(self, state: Tensor, push: Tensor) -> tuple[Tensor, Tensor]:
        env: Any = self
        place, speed = state.unbind(1)
        speed = speed + push - env.gravity * (3 * place).cos()
        speed = speed.clamp(-env.max_speed, env.max_speed)
        place = (place + speed).clamp(env.min_position, env.max_position)
        speed = speed.where(place > env.min_position, speed.clamp(min=0))  # the wall stops it
        arrived = (place >= env.goal_position) & (speed >= env.goal_velocity)
        return torch.stack([place, speed], 1), arrived


class MountainCarContinuous(MountainCar):
    original = originals.Continuous_MountainCarEnv
    pays_from = 32
    constants = *_TRACK, "power"
    power: float

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        state, arrived = self._drive(state, self.power * action[:, 0].clamp(-1, 1))
        return state, 100 * arrived.float() - 0.1 * action[:, 0].square(), arrived


def _wrapped(angle: Tensor) -> Tensor:
    return angle - 2 * math.pi * (angle / (2 * math.pi)).round()


TENSOR_VERSIONS: dict[Any, type[TensorEnv]] = {
    kind.original: kind
    for kind in (CartPole, Pendulum, Acrobot, MountainCar, MountainCarContinuous)
}
