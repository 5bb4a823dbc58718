import numpy as np
import pytest
import torch
from commands import TORCHPOLICY, command
from gymnasium import spaces
from helpers import CHOICE, VECTOR, make_batch, make_policy, result_of, same, sample

import torchpolicy
from torchpolicy.fastpath import Mode, Program, tracing
from torchpolicy.policy.batches import BatchReader

HYBRID = spaces.Dict(move=VECTOR, tool=spaces.MultiDiscrete([2, 3]))
MIXED = spaces.Dict(image=spaces.Box(0, 255, (8, 8, 3), np.uint8), cell=CHOICE, x=VECTOR)
CASES = {
    "a2c": (["loss=a2c"], {}),
    "ppo": ([], {"action": HYBRID}),
    "lstm": (["model=lstm"], {"action": VECTOR}),
    "gru": (["model=gru"], {}),
    "images": ([], {"obs": MIXED}),
    "tied": (["model._target_=toys.Odd"], {}),
    "dropout": (["model._target_=toys.Regularized"], {}),
}


def inputs_for(policy, seed):
    shape = (4, 3) if policy.is_recurrent() else (12,)
    batch = make_batch(policy, *shape, seed=seed)
    batch["episode_start"] = np.random.default_rng(seed).random(shape) < 0.3
    arrays = BatchReader(policy.network).for_learning(batch)
    arrays["coefficients"] = policy.objective.arguments.array_at(seed)
    return {name: torch.tensor(array) for name, array in arrays.items()}


@pytest.mark.parametrize(
    ("case", "mode"),
    [(case, Mode.REPLAY) for case in CASES]
    + [(case, Mode.COMPILE) for case in ("ppo", "dropout")]
    + [pytest.param("lstm", Mode.COMPILE, marks=pytest.mark.slow)],
)
def test_gives_eagers_gradients_as_weights_data_and_coefficients_change(case, mode):
    overrides, kwargs = CASES[case]
    overrides = [*overrides, "loss.entropy_coeff=[[0,0],[3,1]]", "optimizer.lr=0.01"]
    fast, eager = make_policy(*overrides, **kwargs), make_policy(*overrides, **kwargs)
    program = Program(fast.objective, fast.network, inputs_for(fast, 0), mode)
    assert program.mode == mode
    for seed in range(1, 4):
        inputs = inputs_for(eager, seed)
        for name, tensor in inputs.items():
            program.inputs[name].copy_(tensor)
        torch.manual_seed(seed)
        program.run()
        torch.manual_seed(seed)
        expected = eager.objective(inputs)
        torch.testing.assert_close(program.outputs, expected, atol=2e-5, rtol=1e-4)
        for policy in (fast, eager):
            policy.updater.apply(expected["gradient"], 0)
    torch.testing.assert_close(fast.network.state_dict(), eager.network.state_dict())


@pytest.mark.parametrize("model", ["Branching", "Counting", "PythonRandom", "NewBuffer"])
def test_code_that_a_graph_would_freeze_runs_eagerly(model, caplog):
    policy = make_policy(f"model._target_=toys.{model}")
    program = Program(policy.objective, policy.network, inputs_for(policy, 0), Mode.COMPILE)
    assert program.mode == Mode.EAGER
    assert "cannot be traced" in caplog.text
    program.run()
    assert program.outputs["gradient"].isfinite().all()
    if model == "NewBuffer":
        assert policy.model.seen == 12


def test_users_code_is_traced_only_on_request():
    assert make_policy().modes.learning == Mode.REPLAY
    assert make_policy("model._target_=toys.Linear").modes.acting == Mode.EAGER
    assert make_policy("model._target_=toys.Linear", "compile=true").learner.mode == Mode.REPLAY
    own_loss = make_policy("loss._target_=toys.value_only", "+loss.weight=1")
    assert (own_loss.modes.acting, own_loss.modes.learning) == (Mode.REPLAY, Mode.EAGER)


def test_repeated_calls_follow_new_weights():
    policy, other = make_policy(action=HYBRID), make_policy("seed=1", action=HYBRID)
    obs = sample(VECTOR, 2)
    for _ in range(110):
        policy.compute_actions(obs)
    policy.set_weights(other.get_weights())
    assert same(policy.compute_actions(obs)[0], other.compute_actions(obs)[0])


def test_whole_runs_agree_in_every_mode(train):
    overrides = "loss=a2c", "env.id=Pendulum-v1", "env.num_envs=2", "total_steps=640"
    runs = [train(*overrides, f"compile={choice}") for choice in ("false", "auto", "true")]
    assert [result_of(run)["update_mode"] for run in runs] == ["eager", "traced", "compiled"]
    eager, *fast = (torchpolicy.load(run).get_weights() for run in runs)
    for weights in fast:
        for name, array in weights.items():
            np.testing.assert_allclose(array, eager[name], atol=1e-4, rtol=1e-4, err_msg=name)


def test_works_without_a_compiler(tmp_path):
    arguments = "train", "loss=a2c", "total_steps=200", "compile=true", "hydra.run.dir=run"
    bare = {"CXX": "no-such-compiler", "PATH": "", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    code, output = command(*arguments, cwd=tmp_path, program=TORCHPOLICY, **bare)
    assert code == 0 and "there is no C++ compiler no-such-compiler" in output, output
    assert result_of(tmp_path / "run")["update_mode"] == "traced"


def test_the_graph_that_a_gpu_captures_gives_eagers_result():
    policy = make_policy("model=gru")
    inputs = inputs_for(policy, 0)
    expected = policy.objective(inputs)
    graph, arguments = tracing._pruned(
        *tracing._trace_with_fake_tensors(policy.objective, policy.network, inputs, {})
    )
    results = torch.fx.GraphModule(torch.nn.Module(), graph)(*arguments)
    torch.testing.assert_close(results, [*expected.values()])
