"""The same records in JSON of every layout, in Parquet, in Arrow and in a workbook."""

import datetime
import io
import json
import re
import sys
import zipfile
from collections import Counter

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.data import json_records
from knover.data.data_file import DataFile
from knover.data.dialogue import RowError
from knover.data.records import read_records
from knover.data.selection import SelectedPath, Selection
from knover.data.table import Table
from tests.support import run, write

RECORDS = [
    {"messages": [{"role": "user", "content": f"问 {n}?"}, {"role": "assistant", "content": "Yes.", "weight": 0.5}]}
    for n in range(60)
]
ROWS = [{"src": f"问 {n}?", "tgt": "Yes,\nhourly."} for n in range(3)]


def is_record(value):
    if isinstance(value, list):
        return bool(value) and all(isinstance(turn, str) for turn in value)
    return isinstance(value, dict) and "messages" in value


def records(path, remarks=None, **selection):
    file = DataFile(SelectedPath.of(path, Selection(**selection)))
    found = read_records(file, is_record, Counter() if remarks is None else remarks)
    return [f"{file.place(number)}: {value}" if isinstance(value, RowError) else value for number, value in found]


def table_rows(path, remarks=None, **selection):
    file = DataFile(SelectedPath.of(path, Selection(**selection)))
    found = Table(file, ("src", "tgt"), remarks=remarks)
    return [f"{file.place(number)}: {row}" if isinstance(row, RowError) else row for number, row in found]


def one_on_each_line(values, separator="\n"):
    return separator.join(map(json.dumps, values))


BY_ID = {f"id.{n}": record for n, record in enumerate(RECORDS)}
DOCUMENTS = {
    "array": RECORDS,
    "keyed": BY_ID,
    "wrapped": {"version": 1.1, "info": {"tags": [1]}, "data": RECORDS},
    "splits": {"valid": RECORDS[:1], "train": RECORDS, "test": RECORDS[:2]},
    "keyed inside a wrapper": {"dialogues": BY_ID},
    "splits inside a wrapper": {"data": {"dev": RECORDS[:1], "Train": RECORDS}},
    "keyed beside a version": {"version": "1.0", **BY_ID},
    "wrapped beside other lists": {"tags": [["a", "b"]], "data": RECORDS},
    "keyed splits": {"train": BY_ID, "test": {"x": RECORDS[0]}},
}
TEXTS = {
    "lines": one_on_each_line(RECORDS),
    "lines with commas": one_on_each_line(RECORDS, ",\n"),
    "indented values in a row": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "arrays joined with cat": f"{json.dumps(RECORDS[:9], indent=1)}\n\ufeff{json.dumps(RECORDS[9:], indent=1)}",
    "one-line arrays joined with cat": one_on_each_line([RECORDS[:9], RECORDS[9:]]),
    "a wrapped record on each line": '{"data": [\n' + one_on_each_line(RECORDS, ",\n") + "\n]}",
    "a keyed record on each line": "{\n" + ",\n".join(f'"{k}": {json.dumps(v)}' for k, v in BY_ID.items()) + "\n}",
    **{name: json.dumps(document) for name, document in DOCUMENTS.items()},
    **{f"{name}, indented": json.dumps(document, indent=2) for name, document in DOCUMENTS.items()},
}


@pytest.mark.parametrize("start_length", [300, 1 << 20])
@pytest.mark.parametrize("name", TEXTS)
def test_every_json_layout_gives_the_same_records(name, start_length, tmp_path, monkeypatch):
    monkeypatch.setattr(json_records, "_START_LENGTH", start_length)
    assert records(write(tmp_path / "data", TEXTS[name])) == RECORDS


@pytest.mark.parametrize("count", [1, 2, 60])
def test_bare_lists_are_records_in_every_layout(count, tmp_path):
    lists = [["Hi", f"Yes {n}"] for n in range(count)]
    for text in (one_on_each_line(lists), json.dumps(lists), json.dumps(dict(enumerate(lists)))):
        assert records(write(tmp_path / "data.json", text)) == lists


def test_columns_become_rows(tmp_path):
    rows = [{"id": n, **record} for n, record in enumerate(RECORDS)]
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    by_index = {key: dict(enumerate(column)) for key, column in columns.items()}
    as_rows = {"columns": list(columns), "data": [list(row.values()) for row in rows]}
    for document in (columns, by_index, {"train": columns}, as_rows):
        assert records(write(tmp_path / "data", json.dumps(document))) == rows
    with pytest.raises(UserError, match="columns id, messages differ in length"):
        records(write(tmp_path / "data", json.dumps(columns | {"id": list(range(59))}, indent=1)))


@pytest.mark.parametrize("document", [{"data": [{"foo": "a", "bar": "b"}]}, {"d1": {"foo": "a", "bar": "b"}}])
def test_a_refusal_shows_the_keys_inside_the_wrapper(document, tmp_path):
    path = write(tmp_path / "data.json", json.dumps(document))
    run("convert_data", input_file=path, output_file="out.tsv").refused('field_names="src=foo,tgt=bar"')


@pytest.mark.parametrize("as_text", [one_on_each_line, json.dumps, lambda chats: json.dumps(dict(enumerate(chats)))])
def test_a_list_of_pairs_is_one_dialogue(as_text, tmp_path):
    path = write(tmp_path / "data.json", as_text([[["a", "b"], ["c", "d"]], [["e", "f"]]]))
    run("convert_data", input_file=path, output_file="out.tsv").ok()
    assert (tmp_path / "out.tsv").read_text() == "src\ttgt\na\tb\na [SEP] b [SEP] c\td\ne\tf\n"


def test_the_split_follows_the_purpose_or_the_name_and_is_reported(tmp_path):
    path, remarks = write(tmp_path / "data.json", TEXTS["splits"]), Counter()
    assert len(records(path, remarks, purpose="validation")) == 1
    assert "read from 'valid', and none from 'train', 'test'" in next(iter(remarks))
    assert len(records(path, purpose="test")) == len(records(path, split="TEST")) == 2
    with pytest.raises(UserError, match=r"no split called dev. It has valid, train, test. .*data.json#valid"):
        records(path, split="dev")
    with pytest.raises(UserError, match=r"only the split train.*val_set_size"):
        records(write(path, json.dumps({"train": RECORDS})), purpose="validation")


@given(st.lists(st.text('\\"aud8,N: 🙂é', max_size=12), min_size=1, max_size=4), st.booleans(), st.integers(1, 30))
def test_text_survives_any_block_size(tmp_path_factory, texts, ensure_ascii, block):
    values = [{"messages": [text, '": NaN', "\\ud83d"], "id": 2**70} for text in texts]
    path = write(tmp_path_factory.mktemp("json") / "data", json.dumps(values, ensure_ascii=ensure_ascii))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_BLOCK", block)
        assert records(path) == values


def test_what_python_writes_beyond_the_standard(tmp_path):
    values = [{"messages": [], "note": float("nan")}, {"messages": ["a\ud83d"]}, {"messages": ["\ude42"]}, RECORDS[0]]
    first, high, low, last = records(write(tmp_path / "data", json.dumps(values, indent=1)))
    assert (first, last) == ({"messages": [], "note": None}, RECORDS[0])
    assert high.startswith("line 6: expected text, found half of a surrogate pair")
    assert low.startswith("line 11: expected text, found half of a surrogate pair")


def test_a_file_that_is_not_json_is_told_so(tmp_path):
    def convert(text):
        return run("convert_data", input_file=write(tmp_path / "data.jsonl", text), output_file=tmp_path / "out.tsv")

    convert("// exported in March\n" + TEXTS["lines"]).refused("line 1: expected JSON", "// exported in March")
    convert("// exported in March\n" + TEXTS["array, indented"]).refused("line 1: expected JSON")
    convert("<html>Not found</html>").refused("line 1: expected JSON, found '<html>")
    convert(" \n").refused("data.jsonl is empty")


def write_parquet(path, rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=7)
    return path


def write_arrow(path, rows, new_writer=pyarrow.ipc.new_file):
    table = pyarrow.Table.from_pylist(rows)
    with new_writer(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    return path


COLUMNAR = {
    "parquet": write_parquet,
    "arrow": write_arrow,
    "arrow stream": lambda path, rows: write_arrow(path, rows, pyarrow.ipc.new_stream),
}


@pytest.mark.parametrize("name", COLUMNAR)
def test_columnar_files_give_the_records_of_json(name, tmp_path):
    path = COLUMNAR[name](tmp_path / "data", RECORDS)
    assert records(path) == RECORDS
    with pytest.raises(UserError, match="not a table of text"):
        table_rows(path)
    with pytest.raises(UserError, match=r"data is a damaged or truncated (Parquet|Arrow) file"):
        records(write(path, path.read_bytes()[:-200]))


def test_columnar_values_that_json_lacks(tmp_path):
    row = {"Src": ["Hi", "Yes?"], "tgt": "é".encode(), "label": 1, "x": float("nan"), "on": datetime.date(2020, 3, 1)}
    path = write_parquet(tmp_path / "data", [row | {"__index_level_0__": 7}])
    assert records(path) == [{"Src": ["Hi", "Yes?"], "tgt": "é", "label": 1, "x": None, "on": "2020-03-01"}]


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    path = write_parquet(tmp_path / "data", RECORDS)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UserError, match=r"Reading the Parquet file .*requirements-data.txt"):
        records(path)


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


def edit_first_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    parts["xl/worksheets/sheet1.xml"], count = re.subn(old, new, parts["xl/worksheets/sheet1.xml"])
    assert count == 1
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


SHEET = [["src", "tgt"], *(list(row.values()) for row in ROWS)]


def test_a_workbook_as_people_keep_one(tmp_path):
    remarks = Counter()
    path = write_workbook(
        tmp_path / "data", Notes=[["About this file"]], Data=[["March"], [], [" SRC", "Tgt"], *SHEET[1:], []]
    )
    assert table_rows(path, remarks) == ROWS
    assert "from the sheet 'Data', and none from 'Notes'" in next(iter(remarks))
    write_workbook(path, Valid=SHEET[:2], Train=SHEET)
    assert [len(table_rows(path, **choice)) for choice in ({}, {"purpose": "validation"}, {"split": "valid"})] == [
        3,
        1,
        1,
    ]


def test_a_workbook_that_understates_its_size_loses_no_row(tmp_path):
    path = write_workbook(tmp_path / "data", Data=SHEET)
    edit_first_sheet(path, b'ref="A1:B4"', b'ref="A1:A1"')
    assert table_rows(path) == ROWS


def test_a_merged_cell_counts_for_each_of_its_rows(tmp_path):
    path = write_workbook(tmp_path / "data", Data=[["March"], SHEET[0], ["Hi", "a"], [None, "b"], [None, "c"]])
    workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()))
    workbook.active.merge_cells("A1:B1")
    workbook.active.merge_cells("A3:A4")
    workbook.save(path)
    assert [list(row.values()) for row in table_rows(path)] == [["Hi", "a"], ["Hi", "b"], ["", "c"]]


def test_cells_that_are_not_text(tmp_path):
    rows = [[4, 0.1 + 0.2], [True, datetime.datetime(2020, 3, 1)], ["short"], ["a", "=1+1"], ["b", "=2+2"], ["#NAME?"]]
    path = write_workbook(tmp_path / "data", Data=[SHEET[0], *rows])
    edit_first_sheet(path, rb"<f>2\+2</f>.*?</c>", b"<f>2+2</f><v>4</v></c>")
    found = [row if isinstance(row, str) else list(row.values()) for row in table_rows(path)]
    assert found[:3] == [["4", "0.3"], ["true", "2020-03-01"], ["short", ""]]
    assert found[3].startswith("sheet Data, row 5: cell B5 is a formula without a saved result")
    assert found[4] == ["b", "4"]
    assert found[5].startswith("sheet Data, row 7: cell A7 holds the error #NAME?")


def test_every_container_converts_to_the_same_file(tmp_path):
    paths = [
        write(tmp_path / "rows.jsonl", one_on_each_line(ROWS)),
        write_parquet(tmp_path / "rows.parquet", ROWS),
        write_arrow(tmp_path / "rows.arrow", ROWS),
        write_workbook(tmp_path / "rows.xlsx", Data=SHEET),
    ]
    for path in paths:
        run("convert_data", input_file=path, output_file=tmp_path / "out.csv").ok()
        assert table_rows(tmp_path / "out.csv") == ROWS
