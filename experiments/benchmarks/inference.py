"""The time that a trained policy takes to act, through each interface."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from launch import UNEVALUATED, ours, peer
from tables import header, row
from workloads import microseconds_per_call


def onnx_session(file: Path | str):
    """On one thread."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options)


def latency(options: argparse.Namespace) -> None:
    """Microseconds to act on a batch of CartPole observations, on one thread: the median run."""
    import torch

    import torchpolicy

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as run:
        ours("loss=ppo", "total_steps=1", *UNEVALUATED, keep=Path(run))
        policy = torchpolicy.load(run)
        for suffix in ("onnx", "pt2"):
            policy.export_model(f"{run}/policy.{suffix}")
        session = onnx_session(f"{run}/policy.onnx")
        program = torch.export.load(f"{run}/policy.pt2").module()

    header("Rows", "SB3 `predict`", "`compute_actions`", "ONNX Runtime", "`torch.export`")
    for rows in (1, 64, 4096):
        obs, times = np.zeros((rows, 4), np.float32), []
        calls = (
            partial(policy.compute_actions, obs),
            partial(session.run, ["action"], {"obs": obs}),
            partial(program, torch.from_numpy(obs)),
        )
        for _ in range(options.repeats):
            theirs = peer("sb3", "predict", rows)["microseconds"]
            times.append([theirs, *map(microseconds_per_call, calls)])
        theirs, *mine = np.median(times, axis=0)
        row(f"{rows:,}", f"{theirs:,.0f}", *(f"{x:,.0f} ({theirs / x:.1f}x)" for x in mine))
