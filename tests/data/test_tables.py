"""A CSV log as people save it."""

import gzip
import re
import shlex
from contextlib import suppress

import numpy as np
import pytest
from helpers import prepared
from hypothesis import example, given
from hypothesis import strategies as st

from torchpolicy import UserError
from torchpolicy.data import sources
from torchpolicy.data.settings import Columns, Reading

HEADER = "time,episode,site,level,flow rate,valve,reward"
ROWS = [f"10:{t:02},{t // 4},Köln,{t - 3.25},{1200.5 + t},{t % 2},{-t / 8}" for t in range(12)]
CLEAN = "\n".join([HEADER, *ROWS, ""])
NUMBERS = [[t - 3.25, 1200.5 + t, t % 2, -t / 8, t % 4 == 0] for t in range(12)]
COLUMNS = Columns(observations=["level", "flow rate"], actions="valve")
SEMICOLONS = CLEAN.replace(",", ";")


def numbers(folder, text, name="log.csv", columns=COLUMNS):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    found = sources.read(folder / name, Reading(None, True, columns))
    arrays = found.observations[""], found.actions[""], found.rewards, found.episode_start
    return np.column_stack(arrays).tolist()


def with_line(number, line):
    lines = CLEAN.splitlines()
    return "\n".join([*lines[: number - 1], line, *lines[number - 1 :]])


SAME = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "decimal commas": SEMICOLONS.replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace(",", ", "),
    "all quoted": re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN),
    "capitals": CLEAN.upper(),
    "a BOM and Windows lines": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "a title": "Tank 4, level and valve\n\n" + CLEAN,
    "a title from a spreadsheet": "Tank 4,,,,,,\n,,,,,,\n" + CLEAN,
    "sep=": "sep=;\n" + SEMICOLONS,
    "NumPy's header": "# " + CLEAN,
    "an empty line": with_line(4, ""),
    "a line of spaces": with_line(4, "  "),
    "an empty row": with_line(4, ",,,,,,") + "\n,,,,,,\n\n",
    "a last separator": CLEAN.replace("\n", ",\n"),
    "a line break in a text": CLEAN.replace("Köln", '"Köln\nSüd"'),
    "true and false": CLEAN.replace(".5,0,", ".5,FALSE,").replace(".5,1,", ".5,True,"),
    "a typographic minus": CLEAN.replace("-", "\u2212"),
    "named episodes": re.sub(r",(\d),K", r",batch \1,K", CLEAN),
    "an episode as 1 and 1.0": CLEAN.replace("10:05,1,", "10:05,1.0,"),
    "episodes that start over": CLEAN.replace(",2,K", ",0,K"),
    "envs that count their own episodes": "\n".join(
        [f"env,{HEADER}", *(f"{t % 3},{ROWS[t % 3 * 4 + t // 3]}" for t in range(12))]
    )
    .replace(",1,K", ",0,K")
    .replace(",2,K", ",0,K"),
    "a last separator in the rows": "\n".join([HEADER, *(f"{row}," for row in ROWS)]),
    "a title with the names in it": "level and valve of the flow rate\n" + CLEAN,
    "a mode named average": CLEAN.replace("Köln", "average").replace("average", "peak", 5),
    "envs in turn": "\n".join([HEADER, *np.reshape(ROWS, (3, 4)).T.ravel()]),
}


@pytest.mark.parametrize("form", SAME)
def test_these_forms_give_the_clean_dataset(tmp_path, form):
    assert numbers(tmp_path, SAME[form]) == NUMBERS


def test_a_compressed_file_is_read(tmp_path):
    assert numbers(tmp_path, gzip.compress(CLEAN.encode()), "log.csv.gz") == NUMBERS


def test_decimal_commas_are_not_taken_for_separators(tmp_path):
    columns = Columns(observations="a", actions="b")
    assert numbers(tmp_path, "a;b;reward\n1,5;2,5;3,5\n", columns=columns) == [[1.5, 2.5, 3.5, 1]]


def test_done_beside_terminated_marks_the_time_limits(tmp_path):
    (tmp_path / "log.csv").write_text("a,b,done,terminated\n1,0,1,1\n1,0,0,0\n1,0,1,0\n1,0,0,0")
    reading = Reading(None, True, Columns(observations="a", actions="b"))
    found = sources.read(tmp_path / "log.csv", reading)
    assert found.episode_start.tolist() == [1, 1, 0, 1]
    assert found.terminated.tolist() == [1, 0, 0, 0] and not found.unclear_endings


def test_a_star_takes_columns_in_the_order_of_their_numbers(tmp_path):
    columns = Columns(observations="s*", actions="a")
    assert numbers(tmp_path, "s10,s2,a,reward\n10,2,0,0", columns=columns) == [[2, 10, 0, 0, 1]]


WHOLE = "level;flow rate;valve;reward\n1;{};0;0\n"
NOTES = ["", '"open valve', *[""] * 10]
REFUSED = {
    r"row 2 of .* has 'm' in the column level": with_line(2, "s,1,,m,l/s,%,"),
    r"row 7 of .* is empty in the column level": with_line(3, " ").replace(",0.75,", ",,"),
    r"row 8 of .* 'n/a' in the column level": "Title\n\n" + CLEAN.replace(",0.75,", ",n/a,"),
    r"row 6 of .* 'NaN' in the column level": CLEAN.replace(",0.75,", ",NaN,"),
    r"row 2 of .* '1,200.5' in the column flow rate": SEMICOLONS.replace("1200", "1,200"),
    r"row 6 of .* '0,75' in the column level, but row 2": SEMICOLONS.replace("0.75", "0,75"),
    r"'1,200' in the column flow rate, which may have decimals or": WHOLE.format("1,200"),
    r"'1.200' in the column flow rate, which may have decimals or": WHOLE.format("1.200"),
    r"row 2 of .* has 10 cells, but its header has 7": CLEAN.replace(".", ","),
    r"row 13 of .* has 5 cells": CLEAN[:-12],
    r"row 14 of .* 'Total' in the column time": CLEAN + "Total,2,,1.0,1.0,1,1.0",
    r"row 14 of \S* is a row of totals": CLEAN + ",2,,27.0,14472.0,6,-8.25",
    r"row 6 of .* '0 Total' in the column episode": with_line(6, ",0 Total,,1.0,1.0,1,1.0"),
    r"row 5 of .* 'level' in the column level": with_line(5, HEADER),
    r"2 columns named level": CLEAN.replace("site", "level"),
    r"no column valve. It has the columns time, .*, tap, reward": CLEAN.replace("valve", "tap"),
    r"row 3 of .* opens a quote": "\n".join(
        [f"{HEADER},note", *(f"{x},{y}" for x, y in zip(ROWS, NOTES, strict=True))]
    ),
    r"'1.200' in the column flow rate, which may": WHOLE.format("1.200").replace(";", "\t"),
    r"row 6 of .* 'Subtotal' in the column time": with_line(6, "Subtotal,0,,1.0,1.0,1,1.0"),
    r"row 14 of .* 'Max' in the column time": CLEAN + "Max,2,,1.0,1.0,1,1.0",
    r"row 3 of .* may be commented out": CLEAN.replace("10:01", "#10:01"),
    r"add data.columns.timeouts=false": CLEAN.replace("site", "timeout"),
    r"has no rows": HEADER,
    r"is empty": "\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_these_are_refused_by_row_column_and_cause(tmp_path, message):
    with pytest.raises(UserError, match=message):
        numbers(tmp_path, REFUSED[message])


@given(st.integers(0, len(CLEAN)), st.integers(0, 3), st.binary(max_size=3) | st.just(b'"'))
@example(HEADER.index("reward"), 1, b'"')
def test_no_damage_gives_a_traceback_or_changes_two_rows(tmp_path_factory, at, length, noise):
    data = CLEAN.encode()
    damaged = data[:at] + noise + data[at + length :]
    # Unless it is asked for, a reward column with a damaged name is just another column.
    columns = COLUMNS.model_copy(update={"rewards": "reward"})
    with suppress(UserError):
        found = numbers(tmp_path_factory.mktemp("t"), damaged, columns=columns)
        if at > len(HEADER):
            assert sum(row[:3] in [x[:3] for x in found] for row in NUMBERS) >= 11


def test_rows_keep_their_numbers_past_the_first_block(tmp_path):
    rows = ["1.5,2.5,0,0.5"] * 200_000
    rows[5], rows[150_000], rows[190_000] = " ", " ", "1.5,2.5,0,x"
    with pytest.raises(UserError, match="row 190002 of"):
        numbers(tmp_path, "\n".join(["level,flow rate,valve,reward", *rows]))


def test_with_no_columns_the_error_gives_overrides_that_work(tmp_path):
    text = "Tank 4\n" + SEMICOLONS.replace("level", "it's $(level)").replace("Köln", "7")
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(UserError, match="It has the columns time, episode, site, it's") as caught:
        prepared(source := f"data.source={tmp_path}/log.csv")
    found = prepared(source, *shlex.split(str(caught.value).partition("example: ")[2])).dataset
    assert found.entries["observations"] == ["site", "it's $(level)", "flow rate"]
    assert found.entries["actions"] == ["valve"]


def test_an_illegal_action_is_named_by_the_files_row_and_column(tmp_path):
    (tmp_path / "log.csv").write_text("Title\na,b,c,d,push\n0,0,0,0,1\n\n0,0,0,0,2\n")
    columns = "data.columns.observations=[a,b,c,d]", "data.columns.actions=push"
    with pytest.raises(UserError, match=r"the column push holds 2 in row 5 of .*log\.csv"):
        prepared(f"data.source={tmp_path}/log.csv", *columns, "env.id=CartPole-v1")
