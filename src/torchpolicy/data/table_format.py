"""Reads CSV and Parquet tables, with a row for each step."""

import logging
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from torchpolicy.data.dataset import Dataset, Growing
from torchpolicy.data.layouts import by_episode, dataset_of
from torchpolicy.data.names import DONES, Found
from torchpolicy.data.settings import Columns, Reading
from torchpolicy.data.table_cells import Cells
from torchpolicy.data.table_columns import VECTORS, Chosen, choose, plain
from torchpolicy.data.table_files import Batch, Table, open_csv, open_parquet
from torchpolicy.errors import UserError, first_line
from torchpolicy.spaces.leaves import Arrays, Leaves

log = logging.getLogger(__name__)
_ROWS = "rows"


def read_table(path: Path, reading: Reading, is_parquet: bool) -> Dataset:
    named = [x for group in reading.columns.given().values() for xs in group.values() for x in xs]
    try:
        table = open_parquet(path) if is_parquet else open_csv(path, named)
        chosen = choose(path, table.header, reading)
        # Arrow prints a traceback for a broken row that is not in UTF-8, before it raises.
        with mock.patch("sys.unraisablehook"):
            arrays, entries = _read(path, table, chosen, reading)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise UserError(
            f"{path} is not a whole {'Parquet' if is_parquet else 'CSV'} file: "
            f"{first_line(error)}\nCopy or save it again."
        ) from error
    if (envs := arrays.pop("env", None)) is not None and 0 < np.ptp(envs) < len(envs) / 4:
        arrays["episode"] = (envs.astype(np.int64) << 32) + arrays.get("episode", 0)
    if "episode" in arrays and (order := by_episode(arrays["episode"][:, 0])) is not None:
        arrays = {name: array[order] for name, array in arrays.items()}

    found = Found({}, {}, False)
    columns = {each.role: table.header[each.indices[0]] for each in chosen}
    for name in [name for name in arrays if name != _ROWS]:
        array, (role, dot, key) = arrays.pop(name), name.partition(".")
        is_single = array.shape[1] == 1
        if (role == "actions" or (is_single and role in VECTORS)) and _is_whole(array):
            array = array.astype(np.int64)  # by value, since a spreadsheet saves 1.0 as 1
        found.arrays.setdefault(role, {})[dot + key] = array[:, 0] if is_single else array
        found.names[role] = role if role in VECTORS else columns.get(role, role)
    if reading.columns.terminals is None and plain(found.names.get("terminals", "")) in DONES:
        found = found._replace(unclear_endings=True)
    dataset, rows = dataset_of(path, found, reading, is_flat=True), arrays[_ROWS]
    dataset.entries, dataset.locate = entries, lambda row: f"row {rows[row]} of {path}"
    return dataset


def _read(
    path: Path, table: Table, chosen: list[Chosen], reading: Reading
) -> tuple[Arrays, dict[str, list[str]]]:
    """The arrays, and the column of each of their entries."""
    cells, growing, last = Cells(path, table), Growing(path), None
    leaves = Leaves("", reading.observation_space).values() if reading.observation_space else ()
    dtype = np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32
    entries: dict[str, list[str]] = {}
    used = {index for each in chosen for index in each.indices}
    for batch in table.batches(sorted(used)):
        if not len(batch.rows):
            continue
        for index in batch.cells.keys() - used:
            cells.refuse_labelled_rows(batch, index)
        pieces, last = {_ROWS: batch.rows.astype(np.uint32)}, batch
        for each in chosen:
            parts, name = _values(cells, batch, each), each.role + each.key
            names = [table.header[i] for i, x in zip(each.indices, parts, strict=True) for _ in x.T]
            if entries.setdefault(name, names) != names:
                raise UserError(f"the lists of {path} change in length near row {batch.rows[0]}.")
            pieces[name] = np.hstack(parts, dtype=dtype if parts[0].dtype.kind == "f" else None)
        growing.add(pieces)
    if last is None:
        raise UserError(f"{path} has no rows: there is nothing to learn from.")
    for index in last.cells.keys() - used:
        cells.refuse_labelled_rows(last, index, is_last=True)
    cells.check_decimal_marks()
    arrays = growing.arrays()
    vectors = {name: array for name, array in arrays.items() if name.startswith(VECTORS)}
    _refuse_sums(f"row {last.rows[-1]} of {path}", list(vectors.values()))
    for name, array in vectors.items():
        _warn_of_rounding(array, entries[name])
    return arrays, entries


def _values(cells: Cells, batch: Batch, chosen: Chosen) -> list[np.ndarray]:
    read = cells.numbers if chosen.role in (*VECTORS, "rewards") else cells.flags
    read = cells.episodes if chosen.role in ("episode", "env") else read
    try:
        return [read(batch, index) for index in chosen.indices]
    except UserError as error:
        if not chosen.is_guessed or chosen.role not in Columns.model_fields:
            raise
        key = f"data.columns.{chosen.role}"
        raise UserError(
            f"{error}\nIts name made that column {key}. If it is not, add {key}=false."
        ) from None


def _refuse_sums(last_row: str, arrays: list[np.ndarray]) -> None:
    sums = np.concatenate([x[:-1].sum(0, dtype=float) for x in arrays])
    are_sums = np.isclose(np.concatenate([x[-1] for x in arrays]), sums, rtol=1e-3, atol=0.05)
    if len(arrays[0]) > 10 and np.sum(are_sums & (abs(sums) > 1)) > len(sums) / 2:
        raise UserError(f"{last_row} is a row of totals.\nDelete it.")


def _warn_of_rounding(array: np.ndarray, columns: list[str]) -> None:
    low, high = array.min(0), array.max(0)
    is_coarse = (abs(low) > 2**24) & (high - low < 1e-4 * abs(low)) & (array.dtype == np.float32)
    if is_coarse.any():
        log.warning(
            "float32 keeps few of the changes in the column %s, whose values are near %.3g. "
            "Subtract an offset from it.",
            columns[is_coarse.argmax()],
            low[is_coarse.argmax()],
        )


def _is_whole(array: np.ndarray) -> bool:
    chunks = np.array_split(array, len(array) // 65_536 + 1)
    return all(((x == x.round()) & (abs(x) < 2**24)).all() for x in chunks)
