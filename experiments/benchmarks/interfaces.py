"""Every loss through the command line, Python and ONNX, at sizes that nothing was tuned on."""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from inference import onnx_session
from launch import chosen, measured, ours
from tables import header, row
from workloads import microseconds_per_call

# For each size: an env with continuous actions, one with discrete actions, and the layers.
SIZES = {
    "small": ("MountainCarContinuous-v0", "MountainCar-v0", "[48,48]"),
    "large": ("Pusher-v5", "Taxi-v4", "[320,320,320]"),
}
# For each loss: its overrides. The cloning and offline ones learn from PPO's run.
LOSSES = {
    "ppo": "total_steps=6000",
    "a2c": "total_steps=12000",
    "a3c": "total_steps=12000",
    "sac": "total_steps=500",
    "dqn": "total_steps=2000",
    "dyna": "total_steps=100",
    "bc": "data.source={ppo}/demonstrations.npz epochs=5",
    "iql": "data.source={ppo}/demonstrations.npz epochs=5",
    "dagger": "data.expert={ppo} total_steps=300",
}


def interfaces(options: argparse.Namespace) -> None:
    """Seconds for a short run with defaults, and microseconds for one action. One run each."""
    import torchpolicy

    header("Loss", "Size", "Command", "Of it, training", "`train`", "`predict`", "ONNX Runtime")
    for size, (continuous, discrete, layers) in chosen(SIZES, options.only).items():
        with tempfile.TemporaryDirectory() as folder:
            for loss, own in LOSSES.items():
                env, run = discrete if loss == "dqn" else continuous, Path(folder, loss)
                overrides = [f"loss={loss}", f"env.id={env}", f"model.hidden={layers}"]
                overrides += own.format(ppo=Path(folder, "ppo")).split()
                result = ours(*overrides, keep=run)
                if loss == "ppo":
                    measured([sys.executable, "logs.py", env, run, "10000"])
                began = time.perf_counter()
                torchpolicy.train([*overrides, f"hydra.run.dir={run}-again"], quiet=True)
                called = time.perf_counter() - began

                policy = torchpolicy.load(run)
                policy.export_model(file := run / "policy.onnx")
                session = onnx_session(file)
                obs = policy.observation_space.sample()
                batches = {"obs": obs[None], "action_mask": [[True] * 6]}  # Taxi's
                inputs = {each.name: batches[each.name] for each in session.get_inputs()}
                mask = inputs.get("action_mask", [None])[0]
                calls = (
                    partial(policy.predict, obs, action_mask=mask),
                    partial(session.run, ["action"], inputs),
                )
                seconds = result["process_seconds"], result["train_seconds"], called
                cells = [f"{each:.1f}" for each in seconds]
                row(loss, size, *cells, *(f"{microseconds_per_call(x):.0f}" for x in calls))
