"""Weights & Biases and MLflow, as callbacks that are sent what TensorBoard is."""

import logging
import os
import re
import secrets
import threading
import time
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from filelock import FileLock

from torchpolicy.config.flat import flatten
from torchpolicy.errors import UserError, first_line, missing_extra
from torchpolicy.seeding import own_global_streams
from torchpolicy.training.callbacks import Callback, Metrics, Run

log = logging.getLogger(__name__)
SECONDS_BETWEEN_WRITES = 1.0


class _Row(NamedTuple):
    step: int
    time: float
    values: Metrics


class _TrackedRun(Protocol):
    id: str

    def write(self, rows: list[_Row]) -> None: ...

    def close(self, status: str, summary: dict[str, Any]) -> None: ...


@dataclass
class _Tracker(Callback):
    client: ClassVar[str]  # the name of its module, of its extra, and of its id in `run.state`
    _: KW_ONLY
    timeout: float = 30.0

    def __post_init__(self) -> None:
        spec = find_spec(self.client)
        if spec is None or spec.origin is None:  # W&B's own `wandb/` folders have no origin
            raise missing_extra(f"tracker={self.client}", self.client)
        if not (isinstance(self.timeout, int | float) and 0 < self.timeout < threading.TIMEOUT_MAX):
            raise UserError(f"tracker.timeout must be seconds above 0, not {self.timeout!r}.")

    def _open(self, path: Path, config: dict[str, Any], run_id: str | None) -> _TrackedRun:
        raise NotImplementedError

    def on_start(self, run: Run) -> None:
        config = run.config.to_dict()
        config.pop("tracker", None)  # its URI may hold a password
        self._sender = _Sender(self, run.path, config, run.state.get(self.client))
        self._sender.start()
        self._remember(run)

    def on_scalars(self, run: Run, step: int, values: Metrics) -> None:
        self._sender.rows.append(_Row(step, time.time(), {k: float(x) for k, x in values.items()}))
        self._remember(run)  # a slow server may have answered only now

    def on_end(self, run: Run) -> None:
        if sender := vars(self).pop("_sender", None):  # the run may have failed before on_start
            sender.finish(run.result)

    def _remember(self, run: Run) -> None:
        if self._sender.run_id:
            run.state[self.client] = self._sender.run_id


class _Sender:
    """Makes all of one run's calls to a client from a thread, where they may block or fail."""

    def __init__(
        self, tracker: _Tracker, path: Path, config: dict[str, Any], run_id: str | None
    ) -> None:
        self.rows: deque[_Row] = deque()
        self.run_id: str | None = None  # once the tracked run is open
        self._tracker, self._warned = tracker, False
        self._result: dict[str, Any] = {}
        self._answered, self._ended = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._send, args=(path, config, run_id), daemon=True)

    def start(self) -> None:
        with _other_random_streams():
            self._thread.start()
            if not self._answered.wait(self._tracker.timeout):
                self._warn(f"no answer in {self._tracker.timeout:g} s")

    def finish(self, result: dict[str, Any]) -> None:
        with _other_random_streams():
            self._result = result
            self._ended.set()
            if self.run_id:  # a server that has never answered is not waited for again
                self._thread.join(self._tracker.timeout)
                if self._thread.is_alive():
                    self._warn(f"not everything was sent in {self._tracker.timeout:g} s")
        self._warned = True  # anything later would go to the next run's log

    def _send(self, path: Path, config: dict[str, Any], run_id: str | None) -> None:
        try:
            tracked = self._tracker._open(path, config, run_id)
            self.run_id = tracked.id
            self._answered.set()
            ended = False
            while not ended:
                ended = self._ended.wait(SECONDS_BETWEEN_WRITES)
                try:
                    tracked.write([self.rows.popleft() for _ in range(len(self.rows))])
                except Exception as error:  # these rows are lost, but the server may come back
                    self._warn(_describe(error))
            summary = {k: x for k, x in flatten(self._result, "result/").items() if x is not None}
            tracked.close(self._result.get("status", "failed"), summary)
        except Exception as error:
            self._warn(_describe(error))
        finally:
            self.rows = deque(maxlen=0)  # nothing would empty it
            self._answered.set()

    def _warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            message = "The %s tracker failed (%s). Training and TensorBoard are not affected."
            log.warning(message, self._tracker.client, reason)


def _describe(error: Exception) -> str:
    without_passwords = re.sub(r"://[^/\s]*@", "://", first_line(error))
    return f"{type(error).__name__}: {without_passwords}"


def _other_random_streams() -> AbstractContextManager[None]:
    """With a new seed each time, or ids that a client drew from them would repeat."""
    return own_global_streams(secrets.randbits(32), torch.device("cpu"))


@dataclass
class WandB(_Tracker):
    """Logs to Weights & Biases. conf/tracker/wandb.yaml explains the arguments."""

    client = "wandb"
    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] | str | None = None
    mode: str | None = None

    def _open(self, path: Path, config: dict[str, Any], run_id: str | None) -> _TrackedRun:
        import wandb

        users = wandb.setup().settings  # from WANDB_* variables and W&B's settings files
        settings: dict[str, Any] = {"project": "torchpolicy", "run_name": path.name}
        settings |= {"root_dir": str(path.absolute()), "git_root": os.getcwd()}
        settings |= {"console": "off", "quiet": True, "resume": "allow"}
        settings |= {"init_timeout": self.timeout, "finish_timeout": self.timeout}
        if hasattr(users, flush := "x_transaction_log_flush_interval"):  # x_: it may be removed
            settings[flush] = SECONDS_BETWEEN_WRITES  # or a hard kill would lose 15 s
        settings = {k: x for k, x in settings.items() if k not in users.model_fields_set}
        given = {"project": self.project, "entity": self.entity, "mode": self.mode}
        given |= {"run_name": self.name, "run_group": self.group, "run_id": run_id}
        settings |= {key: str(x) for key, x in given.items() if x is not None}
        if settings.get("mode", users.mode) in ("online", "shared") and not _logged_in_to_wandb():
            log.warning("W&B has no login or is set to offline, so this run stays offline.")
            settings["mode"] = "offline"
        tags = [self.tags] if isinstance(self.tags, str) else self.tags
        run = wandb.init(
            config=config,
            tags=[str(tag) for tag in tags] if tags else None,
            reinit="create_new",  # leaves `wandb.run` to the user
            settings=settings | {"finish_timeout_raises": True},
        )
        return _WandBRun(run)


def _logged_in_to_wandb() -> bool:
    """Asked beforehand, since `wandb.init` would prompt for a key."""
    import wandb

    if wandb.run is not None:  # `login` then refuses to say
        return wandb.run.settings.mode in ("online", "shared")
    return wandb.login(prompt=False, verify=False)


class _WandBRun:
    def __init__(self, run: Any) -> None:
        self._run, self.id = run, run.id
        # W&B drops rows whose own step does not rise, as happens after a resume.
        run.define_metric("*", step_metric="global_step")

    def write(self, rows: list[_Row]) -> None:
        for row in rows:
            self._run.log(row.values | {"global_step": row.step})

    def close(self, status: str, summary: dict[str, Any]) -> None:
        self._run.summary.update(summary)
        self._run.finish({"finished": 0, "interrupted": 255}.get(status, 1))  # 255: its Ctrl-C


@dataclass
class MLflow(_Tracker):
    """Logs to MLflow. conf/tracker/mlflow.yaml explains the arguments."""

    client = "mlflow"
    tracking_uri: str | None = None
    experiment: str | None = None
    name: str | None = None
    tags: dict[str, str] | None = None

    def _open(self, path: Path, config: dict[str, Any], run_id: str | None) -> _TrackedRun:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # it is read on import
        # A retry would draw its jitter from Python's global generator, in the middle of training.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
        from mlflow import MlflowClient, MlflowException, get_tracking_uri

        uri = str(self.tracking_uri or get_tracking_uri())
        file = re.match(r"sqlite:///([^?]+)", uri)
        # Parallel runs would all create a new database's tables at once, and some would fail.
        with FileLock(f"{file[1]}.lock") if file else nullcontext():
            client = MlflowClient(uri)  # `start_run` would change the user's active run
        run_id = run_id or os.environ.pop("MLFLOW_RUN_ID", None)  # for one run, as in `start_run`
        run = None
        try:
            run = client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        if run is not None and run.info.lifecycle_stage == "active":
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            if run_id:
                log.warning("This MLflow store has no run %s, so a new one is started.", run_id)
            run = client.create_run(self._experiment_id(client), run_name=path.name)
        tags = {"run_dir": path.absolute()} | ({"mlflow.runName": self.name} if self.name else {})
        return _MLflowRun(client, run, flatten(config), tags | (self.tags or {}))

    def _experiment_id(self, client: Any) -> str:
        from mlflow import MlflowException

        name = self.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return experiment_id  # which `mlflow.set_experiment` sets too
        name = str(name or "torchpolicy")
        if experiment := client.get_experiment_by_name(name):
            return experiment.experiment_id
        try:
            return client.create_experiment(name)
        except MlflowException:
            if experiment := client.get_experiment_by_name(name):  # a parallel run was faster
                return experiment.experiment_id
            raise


class _MLflowRun:
    def __init__(self, client: Any, run: Any, config: dict[str, Any], tags: dict[str, Any]) -> None:
        from mlflow.entities import Param

        self._client, self.id = client, run.info.run_id
        params, earlier = {_mlflow_key(k): str(x) for k, x in config.items()}, run.data.params
        # A param cannot change, so the value that a resume gives it becomes a tag.
        for key, value in params.items():
            if key in earlier and value != run.data.tags.get(f"resumed.{key}", earlier[key]):
                tags[f"resumed.{key}"] = value
        self._log([], tags, [Param(k, x) for k, x in params.items() if k not in earlier])

    def write(self, rows: list[_Row]) -> None:
        self._log(rows, {}, [])

    def close(self, status: str, summary: dict[str, Any]) -> None:
        numbers = {k: x for k, x in summary.items() if isinstance(x, int | float)}
        texts = {k: x for k, x in summary.items() if k not in numbers}
        self._log([_Row(0, time.time(), numbers)], texts, [])
        state = {"finished": "FINISHED", "interrupted": "KILLED"}.get(status, "FAILED")
        self._client.set_terminated(self.id, state)

    def _log(self, rows: list[_Row], tags: dict[str, Any], params: list[Any]) -> None:
        from mlflow.entities import Metric, RunTag

        metrics = [
            Metric(_mlflow_key(tag), float(value), int(1000 * row.time), row.step)
            for row in rows
            for tag, value in row.values.items()
        ]
        run_tags = [RunTag(_mlflow_key(str(key)), str(value)) for key, value in tags.items()]
        self._client.log_batch(self.id, metrics, params, run_tags, synchronous=True)


def _mlflow_key(name: str) -> str:
    """MLflow refuses a whole batch for one name that is not a short, plain, relative path."""
    parts = re.sub(r"[^\w.\- /]", "_", name[:240]).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
