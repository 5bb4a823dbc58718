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


class Classic(TensorEnv):
    original: type[gymnasium.Env]
    first_states: tuple[list[float], list[float]]  # uniform between these
    all_states: tuple[list[float], list[float]]  # the box in which it is compared with the original

    def __init__(self) -> None:
        super().__init__()
        original = self.original()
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

    def __init__(self, sutton_barto_reward: bool = False) -> None:
        super().__init__()
        self._pays_to_live = not sutton_barto_reward

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        gravity, mass, pole_mass, half_length, seconds = 9.8, 1.1, 0.1, 0.5, 0.02
        _, speed, angle, spin = state.unbind(1)
        cos, sin, lever = angle.cos(), angle.sin(), pole_mass * half_length / mass
        push = (action.to(state.dtype) - 0.5) * (20 / mass) + lever * spin.square() * sin
        torque = (gravity * sin - cos * push) / (half_length * 4 / 3 - lever * cos.square())
        rates = torch.stack([speed, push - lever * torque * cos, spin, torque], 1)
        state = state + seconds * rates
        fallen = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))
        return state, torch.ones_like(angle) if self._pays_to_live else -fallen.float(), fallen


class Pendulum(Classic):
    """The state is the angle from upright, and its rate."""

    original = originals.PendulumEnv
    first_states = [-math.pi, -1.0], [math.pi, 1.0]
    all_states = [-math.pi, -8.0], [math.pi, 8.0]

    def __init__(self, g: float = 10.0) -> None:
        super().__init__()
        self._gravity = g

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        (angle, spin), torque, seconds = state.unbind(1), action[:, 0].clamp(-2, 2), 0.05
        cost = angle.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + seconds * (1.5 * self._gravity * angle.sin() + 3 * torque)).clamp(-8, 8)
        state = torch.stack([_wrapped(angle + seconds * spin), spin], 1)
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(1)
        return torch.stack([angle.cos(), angle.sin(), spin], 1)


class Acrobot(Classic):
    """Sutton and Barto's. The state is the angles of the shoulder and elbow, and their rates."""

    original = originals.AcrobotEnv
    first_states = [-0.1] * 4, [0.1] * 4
    all_states = [-math.pi, -math.pi, -10.0, -20.0], [math.pi, math.pi, 10.0, 20.0]

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        torque, seconds = action.to(state.dtype) - 1, 0.2
        slopes = [self._rates(state, torque)]  # one Runge-Kutta step
        for share in (0.5, 0.5, 1.0):
            slopes.append(self._rates(state + seconds * share * slopes[-1], torque))
        state = state + seconds / 6 * (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3])
        shoulder, elbow, shoulder_spin, elbow_spin = state.unbind(1)
        raised = shoulder.cos() + (shoulder + elbow).cos() < -1
        shoulder_spin = shoulder_spin.clamp(-4 * math.pi, 4 * math.pi)
        elbow_spin = elbow_spin.clamp(-9 * math.pi, 9 * math.pi)
        state = torch.stack([_wrapped(shoulder), _wrapped(elbow), shoulder_spin, elbow_spin], 1)
        return state, raised.float() - 1, raised

    @staticmethod
    def _rates(state: Tensor, torque: Tensor) -> Tensor:
        """For links of unit mass, length and inertia, with their mass at the middle."""
        shoulder, elbow, shoulder_spin, elbow_spin = state.unbind(1)
        cos, half_sin = elbow.cos(), 0.5 * elbow.sin()
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        lower = 4.9 * (shoulder + elbow).sin()
        upper = 14.7 * shoulder.sin() + lower
        upper = upper - half_sin * elbow_spin * (elbow_spin + 2 * shoulder_spin)
        share = coupling / inertia
        force = torque + share * upper - half_sin * shoulder_spin.square() - lower
        elbow_gain = force / (1.25 - share * coupling)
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

    def __init__(self, goal_velocity: float = 0) -> None:
        super().__init__()
        self._goal_speed = goal_velocity

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        state, arrived = self._drive(state, 0.001 * (action.to(state.dtype) - 1), goal=0.5)
        return state, -torch.ones_like(state[:, 0]), arrived

    def _drive(self, state: Tensor, push: Tensor, goal: float) -> tuple[Tensor, Tensor]:
        place, speed = state.unbind(1)
        speed = (speed + push - 0.0025 * (3 * place).cos()).clamp(-0.07, 0.07)
        place = (place + speed).clamp(-1.2, 0.6)
        speed = torch.where(place > -1.2, speed, speed.clamp(min=0))  # the wall stops it
        return torch.stack([place, speed], 1), (place >= goal) & (speed >= self._goal_speed)


class MountainCarContinuous(MountainCar):
    original = originals.Continuous_MountainCarEnv
    pays_from = 32

    def step(self, state: Tensor, action: Tensor, noise: Any) -> Outcome:
        state, arrived = self._drive(state, 0.0015 * action[:, 0].clamp(-1, 1), goal=0.45)
        return state, 100 * arrived.float() - 0.1 * action[:, 0].square(), arrived


def _wrapped(angle: Tensor) -> Tensor:
    return angle - 2 * math.pi * (angle / (2 * math.pi)).round()


TENSOR_VERSIONS: dict[Any, type[TensorEnv]] = {
    kind.original: kind
    for kind in (CartPole, Pendulum, Acrobot, MountainCar, MountainCarContinuous)
}
