"""Reads the tables of a LeRobot folder, of version 2 or 3. Its videos are not read."""

import json
import logging
from pathlib import Path

from torchpolicy.data.dataset import Dataset
from torchpolicy.data.joining import joined
from torchpolicy.data.names import natural
from torchpolicy.data.settings import Reading
from torchpolicy.data.table_format import read_table
from torchpolicy.errors import UserError

log = logging.getLogger(__name__)


def read_lerobot(folder: Path, reading: Reading) -> Dataset:
    try:
        info = json.loads((folder / "meta/info.json").read_bytes())
        features = [name for name in info.get("features", ()) if name.startswith("observation.")]
    except (ValueError, AttributeError, TypeError, OSError) as error:
        raise UserError(f"{folder}/meta/info.json is damaged: {error}.\nCopy it again.") from error
    given = reading.columns
    usual = {"observations": ["observation.state"], "actions": ["action"]}
    columns = given.model_copy(update={k: x for k, x in usual.items() if not getattr(given, k)})
    reading = reading._replace(columns=columns)
    files = sorted(folder.glob("data/**/[!.]*.parquet"), key=natural)
    dataset = joined(folder, ((str(x), read_table(x, reading, is_parquet=True)) for x in files))
    dataset.infer_terminations()
    read = {name for names in dataset.entries.values() for name in names}
    if unread := [name for name in features if name not in read]:
        log.warning(
            "The policy will not see %s. Video and images are never read; to add a column of "
            "numbers, list it in data.columns.observations.",
            ", ".join(unread),
        )
    if isinstance(total := info.get("total_frames"), int) and total != len(dataset):
        log.warning("%s has %s of its %s frames.", folder, len(dataset), total)
    return dataset
