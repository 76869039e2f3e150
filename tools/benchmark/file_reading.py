"""CPU time and peak memory of reading each kind of data file into rows, at two sizes ten times apart.

Usage: python -m tools.benchmark.file_reading [OTHER_CHECKOUT]
With another checkout, that one reads the same files too, and the last column is our time over its time.
"""

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
WORDS = sorted(set((ROOT / "data" / "example" / "dialogues.txt").read_text().split()))
SIZES = (10_000, 100_000)
FURTHER_ROUNDS = 2
READ = """
import pathlib, re, sys, time
from knover.data.formats.base import Reading
from knover.data.rows import RowReader

began = time.process_time()
rows = sum(RowReader([pathlib.Path(sys.argv[1])], Reading()).read(lambda *_: 1))
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]
print(rows, time.process_time() - began, int(peak) / 1024)
"""


def dialogues(rows: int) -> Iterator[list[str]]:
    """Four turns each, which make two rows."""
    rng = random.Random(0)
    for _ in range(rows // 2):
        yield [" ".join(rng.choices(WORDS, k=12)) for _ in range(4)]


def table(rows: int) -> Iterator[list[str]]:
    yield ["src", "tgt"]
    for turns in dialogues(rows):
        yield from ([" [SEP] ".join(turns[:end]), turns[end]] for end in (1, 3))


def records(rows: int) -> list[dict[str, Any]]:
    roles = ("user", "assistant") * 2
    return [
        {"messages": [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=True)]}
        for turns in dialogues(rows)
    ]


def write_csv(path: Path, rows: int) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(table(rows))


def write_parquet(path: Path, rows: int) -> None:
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records(rows)), path)


def write_arrow(path: Path, rows: int) -> None:
    import pyarrow

    whole = pyarrow.Table.from_pylist(records(rows))
    with pyarrow.ipc.new_stream(str(path), whole.schema) as writer:
        writer.write_table(whole, max_chunksize=1000)


def write_workbook(path: Path, rows: int) -> None:
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    for cells in table(rows):
        sheet.append(cells)
    workbook.save(path)


WRITERS: dict[str, Callable[[Path, int], object]] = {
    "rows.tsv": lambda path, rows: path.write_text("".join("\t".join(cells) + "\n" for cells in table(rows))),
    "rows.csv": write_csv,
    "lines.jsonl": lambda path, rows: path.write_text("".join(json.dumps(item) + "\n" for item in records(rows))),
    "array.json": lambda path, rows: path.write_text(json.dumps(records(rows), indent=2)),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"train": records(rows)})),
    "keyed.json": lambda path, rows: path.write_text(json.dumps(dict(enumerate(records(rows))))),
    "chats.parquet": write_parquet,
    "chats.arrow": write_arrow,
    "rows.xlsx": write_workbook,
}


def read(checkout: Path, path: Path, rows: int) -> tuple[float, float] | None:
    """Seconds and megabytes, or None if that checkout does not read the file."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, "-c", READ, path], cwd=checkout, env=environment, capture_output=True)
    if done.returncode or int(done.stdout.split()[0]) != rows:
        return None
    seconds, megabytes = map(float, islice(done.stdout.split(), 1, None))
    return seconds, megabytes


def main(other_checkout: str = "") -> None:
    for name, write in WRITERS.items():
        line = f"{name:14}"
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / name
            for rows in SIZES:
                write(path, rows)
                seconds, megabytes = read(ROOT, path, rows) or sys.exit(f"{name} was not read whole.")
                line += f" | {rows:,} rows: {seconds:5.2f} s, {megabytes:3.0f} MB"
            if other_checkout and (theirs := read(Path(other_checkout), path, SIZES[-1])):
                their_seconds, their_megabytes = theirs
                for _ in range(FURTHER_ROUNDS):  # the least time of each, since other work only adds to it
                    seconds = min(seconds, (read(ROOT, path, SIZES[-1]) or (seconds,))[0])
                    their_seconds = min(their_seconds, (read(Path(other_checkout), path, SIZES[-1]) or theirs)[0])
                line += f" | other: {their_seconds:.2f} s, {their_megabytes:.0f} MB | {seconds / their_seconds:.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
