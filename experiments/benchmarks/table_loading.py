"""With FILE ROWS, writes a table. With FILE, reads it, and prints the seconds and MB as JSON."""

import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv, parquet

from torchpolicy.data import conforming, sources, table_format  # noqa: F401 - not to be timed
from torchpolicy.data.settings import Columns, Reading

NAMES = [*(f"sensor{index}" for index in range(8)), "valve", "heater", "reward"]


def write(file: Path, rows: int) -> None:
    numbers = np.random.default_rng(0).standard_normal((len(NAMES), rows), np.float32)
    table = pa.table({"episode": np.arange(rows) // 500, **dict(zip(NAMES, numbers, strict=True))})
    if file.suffix == ".parquet":
        return parquet.write_table(table, file)
    has_commas = file.stem == "commas"
    csv.write_csv(table, file, csv.WriteOptions(delimiter=";" if has_commas else ","))
    if has_commas:
        file.write_bytes(file.read_bytes().replace(b".", b","))
    return None


def read(file: Path) -> list[float]:
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    columns = Columns(observations="sensor*", actions=["valve", "heater"])
    dataset = sources.read(file, Reading(None, True, columns))
    conforming.conform(dataset, conforming.infer_spaces(dataset, "auto"))
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    arrays = dataset.observations[""], dataset.actions[""], dataset.rewards, dataset.episode_start
    return [seconds, sum(x.nbytes for x in arrays) // 2**20, (peak - before) // 1024]


if __name__ == "__main__":
    path = Path(sys.argv[1])
    print(json.dumps(write(path, int(sys.argv[2])) if sys.argv[2:] else read(path)))
