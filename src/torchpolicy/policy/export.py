"""The deterministic policy as an ONNX or torch.export file: observation in, legal action out."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from torchpolicy.errors import UserError, first_line, missing_extra
from torchpolicy.files import replacing
from torchpolicy.policy.network import Network
from torchpolicy.spaces.distributions import torch_dtype
from torchpolicy.spaces.leaves import Arrays, Leaves, categories
from torchpolicy.spaces.masks import MASK

Runner = Callable[[Arrays], list[np.ndarray]]
CHECKED_BATCH_SIZES = (1, 7, 64)
_TYPE_CHECK = torch.ops.aten._assert_tensor_metadata.default  # before each cast


class _Deployed(nn.Module):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        # A caller starts an episode by passing a zero state, so no flag is needed.
        left_out = "episode_start", *network.critic_inputs
        self.inputs = [name for name in network.env_inputs if name not in left_out]
        self.inputs += network.state_inputs
        self.outputs = [*network.actions, *network.state_outputs]

    def forward(self, *tensors: Tensor) -> Tensor | tuple[Tensor, ...]:
        named = dict(zip(self.inputs, tensors, strict=True))
        for name in self.network.critic_inputs:
            leaf = self.network.obs[name]
            named[name] = torch.zeros(
                (tensors[0].shape[0], *leaf.shape), dtype=torch_dtype(leaf.dtype)
            )
        outputs = tuple(self.network.act(named, self.outputs).values())
        return outputs if len(outputs) > 1 else outputs[0]


def export(network: Network, path: Path) -> Path:
    if path.suffix not in (".onnx", ".pt2"):
        raise UserError(f"cannot export to {path.name}: the name must end in .onnx or .pt2.")
    if path.suffix == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise missing_extra("export to ONNX", "export")
    module, rng = _Deployed(network).eval(), np.random.default_rng(0)
    with replacing(path) as file:
        try:
            with _quiet():
                # Not one row, which would fix the batch size.
                run = _write(module, _examples(module, rng, rows=3), file)
        except (RuntimeError, torch._dynamo.exc.TorchDynamoException) as error:
            reason = first_line(error.__cause__ or error)
            raise UserError(
                f"the model cannot be exported: {reason}\n"
                "Replace Python branches on tensors with torch.where."
            ) from error
        for rows in CHECKED_BATCH_SIZES:
            _check(module, run, _examples(module, rng, rows))
    return path


def _write(module: _Deployed, examples: Arrays, file: Path) -> Runner:
    """Returns a function that runs the file as it was written."""
    tensors = tuple(torch.from_numpy(examples[name]) for name in module.inputs)
    batch = torch.export.Dim("batch")
    shapes = (tuple({0: batch} for _ in tensors),)
    with torch.no_grad():  # or the graph would hide in one call that turns gradients off
        program = torch.export.export(module, tensors, dynamic_shapes=shapes)
    for node in program.graph.find_nodes(op="call_function", target=_TYPE_CHECK):
        program.graph.erase_node(node)
    program.graph.eliminate_dead_code()  # the critic
    program.graph_module.recompile()
    if file.suffix == ".pt2":
        # Copies, or each parameter would drag in the whole flat tensor that it is a view of.
        for name, tensor in program.state_dict.items():
            copy = tensor.detach().clone()
            is_parameter = isinstance(tensor, nn.Parameter)
            program.state_dict[name] = nn.Parameter(copy, False) if is_parameter else copy
        torch.export.save(program, content := io.BytesIO())  # its own writer aborts on a full disk
        file.write_bytes(content.getvalue())
        loaded = torch.export.load(file).module()

        def run(inputs: Arrays) -> list[np.ndarray]:
            outputs = loaded(*map(torch.from_numpy, inputs.values()))
            return [x.detach().numpy() for x in (outputs if module.outputs[1:] else [outputs])]

        return run

    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    torch.onnx.export(
        program,
        f=file,
        input_names=module.inputs,
        output_names=module.outputs,
        dynamic_shapes=shapes,
        external_data=False,
        verbose=False,
    )
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda inputs: list(session.run(module.outputs, inputs))


def _check(module: _Deployed, run: Runner, inputs: Arrays) -> None:
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    expected = module.network.act(tensors, module.outputs)
    actuals = run({name: inputs[name] for name in module.inputs})
    for (name, tensor), actual in zip(expected.items(), actuals, strict=True):
        wanted = tensor.numpy()
        if actual.shape == wanted.shape and actual.dtype == wanted.dtype:
            scale = max(1.0, float(np.abs(wanted).max())) if wanted.dtype.kind == "f" else 0
            close = np.isclose(actual, wanted, rtol=0, atol=1e-4 * scale)
            wrong_rows = np.count_nonzero(~close.reshape(len(close), -1).all(axis=1))
            # Rounding may tip one near-tie of a discrete action among many.
            if wrong_rows <= (not scale and len(close) == max(CHECKED_BATCH_SIZES)):
                continue
        raise UserError(
            f"the exported model's {name} differs from the policy's, so it was not written.\n"
            "Check the model for randomness, Python state, or an actor that reads critic_only."
        )


def _examples(module: _Deployed, rng: np.random.Generator, rows: int) -> Arrays:
    network = module.network
    arrays = _random_values(network.obs, rng, rows)
    for name, normalizer in network.normalizers.items():
        if name in arrays and arrays[name].dtype.kind == "f":  # like those seen in training
            spread = (
                rng.standard_normal((rows, len(normalizer.mean))) * normalizer.var.sqrt().numpy()
            )
            arrays[name][...] = (normalizer.mean.numpy() + spread).reshape(arrays[name].shape)
    if network.previous_action is not None:
        arrays |= _random_values(network.previous_action.leaves, rng, rows)
    arrays[MASK] = rng.random((rows, network.masks.size)) < 0.7
    arrays["prev_reward"] = rng.standard_normal(rows, np.float32)
    for name, state in network.initial_state(rows).items():
        arrays[name] = rng.uniform(-1, 1, state.shape).astype(np.float32)
    return {name: arrays[name] for name in (*module.inputs, *network.critic_inputs)}


def _random_values(leaves: Leaves, rng: np.random.Generator, rows: int) -> Arrays:
    arrays = leaves.zeros(rows)
    for name, leaf in leaves.items():
        shape = arrays[name].shape
        if leaf.is_box:
            low, high = (x.astype(float).clip(-1e3, 1e3) for x in (leaf.space.low, leaf.space.high))
            arrays[name][...] = rng.uniform(low, high + (leaf.dtype.kind != "f") * 0.99, shape)
        else:
            counts, starts = (array.reshape(leaf.shape) for array in categories(leaf.space))
            arrays[name][...] = starts + rng.integers(counts, size=shape)
    return arrays


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals. The check afterwards is what counts."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
