"""A CSV or Parquet file as a header, and batches of rows that know their place in the file."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import compute, parquet
from pyarrow import csv as arrow_csv

from torchpolicy.data.table_columns import matches
from torchpolicy.errors import UserError

SEPARATORS = ",;\t| "
MOST_TITLE_LINES, MOST_HEADER_BYTES = 100, 2**20


class Batch(NamedTuple):
    cells: dict[int, Any]  # Arrow arrays, by the index of their column
    rows: np.ndarray  # as a spreadsheet would number them


class Table(NamedTuple):
    header: list[str]
    batches: Callable[[list[int]], Iterator[Batch]]  # with those columns, and perhaps others
    separator: str = ","


def open_parquet(path: Path) -> Table:
    file = parquet.ParquetFile(path, pre_buffer=False)
    header = file.schema_arrow.names

    def batches(indices: list[int]) -> Iterator[Batch]:
        first = 1
        for batch in file.iter_batches(columns=[header[index] for index in indices]):
            rows = np.arange(first, first := first + len(batch))
            yield Batch({index: batch.column(header[index]) for index in indices}, rows)

    return Table(header, batches)


def open_csv(path: Path, names: list[str]) -> Table:
    """Its header is the line that has most of the `names`, which also settles the separator. A
    guess from the rows would take decimal commas for separators, and rows for a title."""
    with pa.input_stream(path) as stream:
        text = stream.read(MOST_HEADER_BYTES).decode("utf-8-sig", errors="replace")
    if not text.strip():
        raise UserError(f"{path} is empty: there is nothing to learn from.")
    if "\0" in text[:32]:
        raise UserError(
            f"{path} is not UTF-8 text, Parquet, HDF5 or .npz.\nSave a table as CSV UTF-8."
        )
    lines = [line[:131_000] for line in islice(io.StringIO(text, None), MOST_TITLE_LINES)]
    best: tuple[tuple[float, ...], int, str, list[str]] | None = None
    for (number, line), separator in product(enumerate(lines), SEPARATORS):
        cells = next(csv.reader([line.lstrip("# ")], delimiter=separator), [])
        cells = [cell.strip().strip('"') for cell in cells]
        hits = sum(bool(matches(name, cells)) for name in names)
        words: float = sum(bool(re.match(r"[^\W\d]", cell)) for cell in cells)
        words = min(words, 1.5) if separator == " " else words  # a title has many
        if best is None or (hits, words) > best[0]:
            best = (hits, words), number, separator, cells
        if names and hits == len(names) and separator != " ":
            break
    assert best is not None
    _, number, separator, header = best
    # The header or the rows alone may end in a separator.
    first_row = next(csv.reader(lines[number + 1 : number + 2], delimiter=separator), [])
    if not any(map(str.strip, header[len(first_row) :] + first_row[len(header) :])):
        header = (header + [""] * len(first_row))[: len(first_row)]
    return Table(header, lambda _: _csv_batches(path, number + 1, separator, header), separator)


def _csv_batches(path: Path, skipped: int, separator: str, header: list[str]) -> Iterator[Batch]:
    blanks, broken = [], []

    def on_other_length(row: Any) -> str:
        is_comment = row.text.startswith("#") and row.actual_columns <= row.expected_columns / 2
        is_blank = is_comment or not row.text.strip(SEPARATORS + "`")
        blanks.append(row.number) if is_blank else broken.append(row)
        return "skip" if is_blank else "error"

    names = [str(index) for index in range(len(header))]
    options = (
        arrow_csv.ReadOptions(use_threads=False, skip_rows=skipped, column_names=names),
        arrow_csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,  # so that the rows keep their numbers
            invalid_row_handler=on_other_length,
        ),
        # Unchecked, since text in a column that is not used may have any encoding.
        arrow_csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )
    last = skipped
    try:
        for batch in arrow_csv.open_csv(pa.input_stream(path), *options):
            rows = np.arange(last + 1, last + 1 + len(batch) + len(blanks))
            rows = np.setdiff1d(rows, blanks, assume_unique=True)[: len(batch)]
            last = rows.item(-1) if len(rows) else last
            cells = [compute.ascii_trim(column, ' \t"') for column in batch.columns]
            _refuse_swallowed_rows(path, cells, rows, separator)
            filled = sum(compute.binary_length(column).to_numpy() for column in cells) > 0
            if not np.all(filled):
                cells, rows = [column.filter(filled) for column in cells], rows[filled]
            yield Batch(dict(enumerate(cells)), rows)
    except pa.ArrowInvalid as error:
        if str(error).startswith(("Empty CSV", "Could not skip")):  # there is only the header
            return
        if "straddling" in str(error):
            raise _open_quote(f"a row after row {last} of {path}") from None
        if not broken:
            raise
        row = broken[0]
        raise UserError(
            f"row {row.number} of {path} has {row.actual_columns} cells, but its header has "
            f"{row.expected_columns}: {row.text!r:.80}.\nComplete or delete that row. With decimal "
            "commas, put semicolons between the columns."
        ) from None


def _refuse_swallowed_rows(path: Path, cells: list[Any], rows: np.ndarray, separator: str) -> None:
    """A quoted text may have line breaks, but not a whole row's separators too."""
    for column in cells:
        if any(mark in column.buffers()[2].to_pybytes() for mark in (b"\n", b"\r")):
            is_long = compute.count_substring(column, separator).to_numpy() >= len(cells) - 1
            has_break = compute.match_substring_regex(column.cast(pa.binary()), "[\r\n]")
            if (is_rows := is_long & has_break.to_numpy(zero_copy_only=False)).any():
                raise _open_quote(f"row {rows[is_rows.argmax()]} of {path}")


def _open_quote(place: str) -> UserError:
    return UserError(
        f'{place} opens a quote (") that takes in the rows after it.\nClose or delete that quote.'
    )
