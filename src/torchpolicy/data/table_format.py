"""Reads CSV and Parquet tables, with a row for each step."""

from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from torchpolicy.data.dataset import Dataset, Growing
from torchpolicy.data.layouts import by_episode, dataset_of
from torchpolicy.data.names import DONES, Found
from torchpolicy.data.settings import Reading
from torchpolicy.data.table_cells import TOTAL, Cells, text_of
from torchpolicy.data.table_columns import VECTORS, Chosen, choose, plain
from torchpolicy.data.table_files import Batch, Table, open_csv, open_parquet
from torchpolicy.errors import UserError, first_line
from torchpolicy.spaces.leaves import Arrays, Leaves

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
    if "episode" in arrays and (order := by_episode(arrays["episode"][:, 0])) is not None:
        arrays = {name: array[order] for name, array in arrays.items()}

    found = Found({}, {}, False)
    for role, key, indices in chosen:
        array = arrays.pop(role + key)
        is_single = array.shape[1] == 1
        if (role == "actions" or (is_single and role in VECTORS)) and _is_whole(array):
            array = array.astype(np.int64)  # by value, since a spreadsheet saves 1.0 as 1
        found.arrays.setdefault(role, {})[key] = array[:, 0] if is_single else array
        found.names[role] = role if role in VECTORS else table.header[indices[0]]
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
    readers = dict.fromkeys((*VECTORS, "rewards"), cells.numbers) | {"episode": cells.episodes}
    leaves = Leaves("", reading.observation_space).values() if reading.observation_space else ()
    dtype = np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32
    entries: dict[str, list[str]] = {}
    for batch in table.batches(sorted({index for each in chosen for index in each.indices})):
        if not len(batch.rows):
            continue
        pieces, last = {_ROWS: batch.rows.astype(np.uint32)}, batch
        for role, key, indices in chosen:
            parts = [readers.get(role, cells.flags)(batch, index) for index in indices]
            names = [table.header[i] for i, x in zip(indices, parts, strict=True) for _ in x.T]
            if entries.setdefault(role + key, names) != names:
                raise UserError(f"the lists of {path} change in length near row {batch.rows[0]}.")
            is_float = parts[0].dtype.kind == "f"
            pieces[role + key] = np.hstack(parts, dtype=dtype if is_float else None)
        growing.add(pieces)
    if last is None:
        raise UserError(f"{path} has no rows: there is nothing to learn from.")
    cells.check_decimal_marks()
    arrays = growing.arrays()
    _refuse_totals(path, last, [arrays[x.role + x.key] for x in chosen if x.role in VECTORS])
    return arrays, entries


def _refuse_totals(path: Path, last: Batch, arrays: list[np.ndarray]) -> None:
    """The last row is one if it is labelled so, or if it holds the sums of the others."""
    is_labelled = any(
        TOTAL.fullmatch(label := text_of(last, index, -1)) and label != text_of(last, index, 0)
        for index in last.cells
    )
    sums = np.concatenate([x[:-1].sum(0, dtype=float) for x in arrays])
    are_sums = np.isclose(np.concatenate([x[-1] for x in arrays]), sums, rtol=1e-3, atol=0.05)
    if is_labelled or (len(arrays[0]) > 10 and np.sum(are_sums & (abs(sums) > 1)) > len(sums) / 2):
        raise UserError(f"row {last.rows[-1]} of {path} is a row of totals.\nDelete it.")


def _is_whole(array: np.ndarray) -> bool:
    chunks = np.array_split(array, len(array) // 65_536 + 1)
    return all(((x == x.round()) & (abs(x) < 2**24)).all() for x in chunks)
