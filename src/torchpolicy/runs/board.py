"""The TensorBoard event file of a run."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as hparams
from tensorboard.summary.writer.record_writer import RecordWriter

from torchpolicy.errors import UserError


class Board:
    """Writes each log as one event, at once: no thread, and nothing is lost to a hard kill."""

    def __init__(self, run_dir: Path, first_step: int) -> None:
        # Numbered, so that TensorBoard reads a resumed run's files in order.
        number = len(list(run_dir.glob("events.out.tfevents.*")))
        self._path = run_dir / f"events.out.tfevents.{int(time.time())}.{number:04d}"
        self._writer = RecordWriter(self._path.open("wb", buffering=0))
        self._write(Event(file_version="brain.Event:2"))
        # Hides whatever an earlier process logged after the checkpoint that this one starts from.
        self._write(Event(step=first_step, session_log=SessionLog(status=SessionLog.START)))

    def scalars(self, step: int, values: dict[str, float]) -> None:
        entries = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self._write(Event(step=step, summary=Summary(value=entries)))

    def settings(self, name: str, values: dict[str, Any]) -> None:
        """The run's row in the HParams tab, which takes its columns from all the runs."""
        plain = {k: x if isinstance(x, int | float) else str(x) for k, x in values.items()}
        self._write(Event(summary=hparams.hparams_pb(plain, trial_id=name)))

    def clip(self, step: int, tag: str, gif: bytes, width: int, height: int) -> None:
        image = Summary.Image(width=width, height=height, colorspace=3, encoded_image_string=gif)
        self._write(Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, image=image)])))

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        try:
            self._writer.write(event.SerializeToString())
        except OSError as error:
            raise UserError(
                f"could not write {self._path}: {error.strerror}.\nFree some space, then resume."
            ) from error

    def close(self) -> None:
        self._writer.close()
