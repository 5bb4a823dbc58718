"""The numbers in a table's cells, or an error that names the row and the column."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
from pyarrow import compute

from torchpolicy.data.table_files import Batch, Table
from torchpolicy.errors import UserError

_NUMBER = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_THOUSANDS = r"^[^0-9]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_SPELLINGS = {"\u2212": "-", "^(?i:true|yes)$": "1", "^(?i:false|no)$": "0"}
_TOTAL = r"(?i)^(\S+ )?(sub)?(totals?|sum):?$"
_SUMMARY = r"(?i)^(mean|average|avg|min|max|count):?$"
_CORRECT = (
    "Correct or delete that row. A number may have no unit, brackets or thousands separators."
)


class Cells:
    """Reads one file, whose numbers must all have the same decimal mark."""

    def __init__(self, path: Path, table: Table) -> None:
        self._path, self._table = path, table
        self._marks: dict[str, str] = {}  # the first cell that has each
        self._decimal: set[str] = set()  # the marks that some cell shows to be decimal
        self._episodes: dict[object, int] = {}

    def numbers(self, batch: Batch, index: int) -> np.ndarray:
        """[rows, entries]: a cell of a Parquet file may hold a list."""
        cells = batch.cells[index]
        cells = getattr(cells, "storage", cells)  # of a tensor
        cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
        self._refuse_empty(batch, index)
        while pa.types.is_nested(cells.type) and hasattr(cells.type, "value_type"):
            lengths = compute.list_value_length(cells).to_numpy(zero_copy_only=False)
            if (odd := (lengths != lengths[0]) | (lengths == 0)).any():
                row = odd.argmax() * len(batch.rows) // len(odd)
                self._refuse(batch, index, row, "which is not as long as the other lists")
            cells = cells.flatten()
        if pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type):
            cells = self._parsed(cells, lambda row: self._cell(batch, index, row))
        try:
            values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid):
            self._refuse(batch, index, 0, "which is not a number")
        values = values.reshape(len(batch.rows), -1)
        if not (good := (np.abs(values) < 3e38).all(1)).all():
            self._refuse(batch, index, good.argmin(), "which is not a plain, finite number")
        result: np.ndarray = values
        return result

    def flags(self, batch: Batch, index: int) -> np.ndarray:
        values = self.numbers(batch, index)
        if (wrong := ((values != 0) & (values != 1)).any(1) | (values.shape[1] > 1)).any():
            self._refuse(batch, index, wrong.argmax(), "where 0 or 1 is needed")
        return values == 1

    def episodes(self, batch: Batch, index: int) -> np.ndarray:
        """A number for each name, which may be any text."""
        self._refuse_empty(batch, index)
        cells = batch.cells[index]
        cells = cells.flatten() if hasattr(cells, "value_lengths") else cells
        encoded = compute.dictionary_encode(cells)
        codes, names = encoded.indices.to_numpy(), encoded.dictionary
        names = names.cast(pa.int64()) if pa.types.is_timestamp(names.type) else names
        names = names.cast(pa.binary()) if pa.types.is_string(names.type) else names
        numbers = []
        for code, name in enumerate(map(_text, names.to_pylist())):
            if re.match(_TOTAL, name):
                self._refuse(batch, index, (codes == code).argmax(), "so it is a row of totals")
            name = re.sub(r"^(\d+)[.,]0+$", r"\1", name)
            numbers.append(self._episodes.setdefault(name, len(self._episodes)))
        return np.array(numbers, np.int32)[codes].reshape(len(batch.rows), -1)

    def refuse_labelled_rows(self, batch: Batch, index: int, is_last: bool = False) -> None:
        """Of a column that is not used. A label in two rows running is an ordinary value."""
        cells = batch.cells[index].cast(pa.binary())
        labels = {_SUMMARY if is_last else _TOTAL: "so it is a row of totals"}
        labels |= {} if index else {"^#": "so it may be commented out"}
        for label, why in labels.items():
            rows = np.flatnonzero(compute.match_substring_regex(cells, label))
            if label == _SUMMARY:
                is_odd = len(rows) > 0 and rows.item(0) >= max(len(cells) - 3, 3)
            else:
                is_odd = 0 < len(rows) < len(cells) and 1 not in np.diff(rows)
            if is_odd:
                self._refuse(batch, index, rows[0], why, "Delete that row.")

    def _parsed(self, cells: Any, describe: Callable[[int], str]) -> Any:
        """Null where a cell is no number."""
        for mark in ".,":
            if mark in self._decimal:
                continue
            has = compute.match_substring(cells, mark)
            if (row := compute.index(has, True).as_py()) >= 0:
                self._marks.setdefault(mark, describe(row))
                grouped = compute.match_substring_regex(cells.filter(has), _THOUSANDS)
                self._decimal |= set() if compute.all(grouped).as_py() else {mark}
        if "," in self._marks:
            cells = compute.replace_substring(cells, ",", ".")
        try:
            return cells.cast(pa.float64())
        except pa.ArrowInvalid:
            cells = cells.cast(pa.binary())
        for spelling, usual in _SPELLINGS.items():
            cells = compute.replace_substring_regex(cells, spelling, usual)
        cells = compute.if_else(compute.match_substring_regex(cells, _NUMBER), cells, None)
        return cells.cast(pa.string()).cast(pa.float64())

    def check_decimal_marks(self) -> None:
        """Once every cell has been read."""
        fix = "Save it with decimal points, no thousands separators, and commas between columns."
        if len(self._marks) > 1:
            raise UserError(f"{self._marks[',']}, but {self._marks['.']}.\n{fix}")
        for mark, cell in self._marks.items():
            if not self._decimal and (mark == "," or self._table.separator != ","):
                raise UserError(f"{cell}, which may have decimals or thousands.\n{fix}")

    def _refuse_empty(self, batch: Batch, index: int) -> None:
        cells = batch.cells[index]
        is_empty = compute.equal(cells, "") if pa.types.is_string(cells.type) else False
        if (row := compute.index(compute.or_kleene(cells.is_null(), is_empty), True).as_py()) >= 0:
            raise UserError(
                f"row {batch.rows[row]} of {self._path} is empty in the column "
                f"{self._table.header[index]}.\nFill that cell, or delete the row."
            )

    def _cell(self, batch: Batch, index: int, row: Any) -> str:
        return (
            f"row {batch.rows[row]} of {self._path} has {_text_of(batch, index, row)!r:.60} in the "
            f"column {self._table.header[index]}"
        )

    def _refuse(
        self, batch: Batch, index: int, row: Any, why: str, fix: str = _CORRECT
    ) -> NoReturn:
        raise UserError(f"{self._cell(batch, index, row)}, {why}.\n{fix}")


def _text_of(batch: Batch, index: int, row: Any) -> str:
    cell = batch.cells[index][int(row)]
    return _text(cell.as_buffer().to_pybytes() if pa.types.is_string(cell.type) else cell)


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
