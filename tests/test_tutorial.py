"""Runs docs/tutorial.md in a real Jupyter kernel, then a model and a loss defined there."""

import json
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from helpers import ROOT, result_of
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient import NotebookClient

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tutorial")]  # one kernel for all

BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)

FINDINGS = """
import json

print(json.dumps({
    "run": str(run_dir.resolve()),
    "baseline": baseline.mean,
    "curves": {tag: curves[tag].values.tolist() for tag in ("eval/return", "eval/lead")},
    "learned": learned.mean,
    "by_rule": by_rule.mean,
    "wins": int(wins),
    "predicted": np.array(actions).tolist(),
    "deployed": deployed.tolist(),
}))
"""

# A3C's workers are other processes, which cannot import what a notebook defines.
OWN_CODE = """
from torch import nn
from torchpolicy import losses
from torchpolicy.models import Model


class Linear(Model):
    def __init__(self, observation_space, action_space, num_outputs, config):
        super().__init__(observation_space, action_space, num_outputs, config)
        self.actor = nn.Linear(observation_space.shape[0], num_outputs)
        self.critic = nn.Linear(observation_space.shape[0], 1)
        nn.init.zeros_(self.actor.weight)

    def forward(self, features):
        return self.actor(features), self.critic(features).squeeze(-1)


def always_wait(output, batch, **settings):
    total, statistics = losses.actor_critic(output, batch, **settings)
    chance = output.logits.softmax(-1)[:, 1].mean()
    return total - 10 * chance.log(), statistics | {"policy/waits": chance}


own_run = torchpolicy.train(
    {"loss": "a3c", "total_steps": 20_000, "optimizer.lr": 0.02, "eval.every": 0},
    env=lambda: Battery(first_year),
    model=Linear,
    loss=always_wait,
    quiet=True,
)
own = torchpolicy.load(own_run, model=Linear)
print(json.dumps({
    "run": str(own_run.resolve()),
    "is_linear": isinstance(own.model, Linear),
    "waits": torchpolicy.history(own_run)["policy/waits"].values.tolist(),
    "actions": [int(own.predict(obs)[0]) for obs in observations],
}))
"""


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    sources = [*BLOCKS, FINDINGS, OWN_CODE]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(x) for x in sources])
    folder = tmp_path_factory.mktemp("tutorial")
    # Not under `folder`: a socket's path may have only about 100 characters.
    with tempfile.TemporaryDirectory() as private, pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, private)
        manager = AsyncKernelManager(
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # none that the user installed
            transport="ipc",
            ip=f"{private}/kernel",
        )
        manager.kernel_spec.argv[0] = sys.executable
        client = NotebookClient(notebook, manager, timeout=120)
        client.execute(cwd=folder, cleanup_kc=True)
    return notebook.cells


def printed(cell):
    return "".join(each.text for each in cell.outputs if each.output_type == "stream")


@pytest.fixture(scope="module")
def found(cells):
    return json.loads(printed(cells[-2]))


def test_the_learner_beats_the_rule_on_the_next_year(found):
    assert found["by_rule"] > 1000  # a fair rival
    assert found["learned"] > 1.15 * found["by_rule"]
    assert found["wins"] >= 90


def test_the_callback_logs_the_lead_at_each_evaluation(found):
    returns, leads = found["curves"]["eval/return"], found["curves"]["eval/lead"]
    assert len(leads) >= 5
    assert leads == pytest.approx([each - found["baseline"] for each in returns], abs=0.01)
    assert leads[-1] > max(leads[0], 0)


def test_the_onnx_file_acts_as_predict_does(found):
    assert len(found["predicted"]) == 7 * 24
    assert set(found["predicted"]) == {-1, 0, 1}
    assert found["deployed"] == found["predicted"]


def test_the_notebook_gets_one_bar_that_reaches_the_end(cells, found):
    (cell,) = [each for each in cells[: len(BLOCKS)] if "torchpolicy.train(" in each.source]
    (bar,) = [each.data["text/html"] for each in cell.outputs if "data" in each]
    value, total = map(int, re.match(r'<progress value="(\d+)" max="(\d+)">', bar).groups())
    result = result_of(Path(found["run"]))
    assert value == min(result["env_steps"], total)
    assert value == total or result["stopped_by"] == "eval.patience"

    progress_line = rf"\d/{total:,} steps"
    assert re.search(progress_line, (Path(found["run"]) / "train.log").read_text())
    assert not re.search(progress_line, printed(cell))
    assert "Finished after" in printed(cell)


def test_no_cell_prints_a_warning(cells):
    assert not [x.text for cell in cells for x in cell.outputs if x.get("name") == "stderr"]


def test_a3c_trains_the_notebooks_own_model_and_loss(cells):
    assert {each.output_type for each in cells[-1].outputs} == {"stream"}  # quiet: no bar
    own = json.loads(printed(cells[-1]))
    assert result_of(Path(own["run"]))["status"] == "finished"
    assert own["is_linear"]
    assert own["waits"][-1] > 0.7  # from about a third
    assert own["actions"].count(0) > 0.9 * len(own["actions"])
