import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.common.reading import MAX_LINE_LENGTH, TextFile
from knover.data.formats.base import Reading
from knover.data.rows import RowReader
from knover.data.table import Table
from tests.support import EXAMPLE, TINY, TOKENIZER, evaluation, plan, run, write

ROWS = [['Hi, there! [SEP] She said "no".', "Café, then?"], ["Is it 5; or 6?", "Six."]]
CLEAN = "src\ttgt\n" + "".join("\t".join(row) + "\n" for row in ROWS)


def spreadsheet(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([["src", "tgt"], *rows])
    return text.getvalue()


SAME = {
    "BOM": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "bare CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + CLEAN).encode("utf-16-be"),
    "no final newline": CLEAN.rstrip("\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\t\n\n"),
    "title": "Dialogues, March\n\n" + CLEAN,
    "header case and spaces": CLEAN.replace("src\ttgt", " SRC \tTgt"),
    "columns swapped, one extra": "tgt\tid\tsrc\n" + "".join(f"{tgt}\t7\t{src}\n" for src, tgt in ROWS),
    "trailing tabs": CLEAN.replace("\n", "\t\n"),
    "commas": spreadsheet(ROWS),
    "semicolons": spreadsheet(ROWS, delimiter=";"),
    "quoted tabs": spreadsheet(ROWS, delimiter="\t"),
    "all quoted": spreadsheet(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "line break in a cell": spreadsheet([[ROWS[0][0], "Café,\nthen?"], ROWS[1]], delimiter="\t"),
    "tight [SEP]": CLEAN.replace(" [SEP] ", "[SEP]"),
    "U+2028 and form feed": CLEAN.replace("Is it", "Is\u2028it").replace("or 6", "or\f6"),
    "joined with cat": CLEAN.replace("Is it", "\ufeffsrc\ttgt\nIs it"),
    "gzip": gzip.compress(CLEAN.encode()),
}


@pytest.fixture
def read(training, tmp_path):
    def records(content, **options):
        data = plan("train", **training | {"train_file": write(tmp_path / "rows.tsv", content)} | options).data
        return [example.record for example in data]

    return records


@pytest.mark.parametrize("name", SAME)
def test_a_table_gives_the_same_records(name, read):
    assert read(SAME[name]) == read(CLEAN)


@pytest.mark.parametrize(
    "rows",
    [
        [['"Hello"', '"Yes"'], ["Who?", "Me."]],
        [['"Hello', "Yes"], ["Who?", 'Me"']],
        [['"Stop," he said', 'A 12" pizza']],
    ],
)
def test_a_quote_mark_in_a_plain_table_is_text(rows, tmp_path):
    path = write(tmp_path / "rows.tsv", "src\ttgt\n" + "".join("\t".join(row) + "\n" for row in rows))
    assert [list(row.values()) for _, row in Table(TextFile(path), ("src",))] == rows


cells = st.text(' ab,;"\n\té', min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;"))
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = write(tmp_path_factory.mktemp("table") / "rows.csv", spreadsheet(rows, delimiter=delimiter))
    assert [tuple(row.values()) for _, row in Table(TextFile(path), ("src",))] == rows


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN + "only one cell\n", {}, "line 4: expected 2 cells"),
        (CLEAN + "a\tb\tc\n", {}, "line 4: expected 2 cells"),
        (CLEAN.encode("cp1252"), {}, "line 2: byte 0xe9 is not UTF-8"),
        (CLEAN.encode("utf-16-le"), {}, "line 1: byte 0x00"),
        (gzip.compress((EXAMPLE / "train.tsv").read_bytes())[:-200], {}, "truncated gzip"),
        (b"PK\x03\x04...", {}, "workbook"),
        ("", {}, "is empty"),
        ("src\ttgt\n", {}, "has no rows"),
        ("Hi\tHello\n", {}, "line 1: expected a header"),
        ("src\tsrc\ttgt\n", {}, "names a column twice"),
        ("src\nHi\n", {}, "no tgt column"),
        ("src\ttgt\nHi\x01me\tYes\n", {"use_role": True}, "line 2: expected a role number"),
        ("src\ttgt\nHi\x019\tYes\n", {"use_role": True}, "line 2: expected each role to be below 4"),
        ("src\ttgt\tlabel\nHi\tYes\tmaybe\n", {"model": "NSPModel"}, "line 2: expected the label 0 or 1"),
        ("src\ttgt\n▁Hi\t▁Yes\n", {}, "data_format=tokenized"),
        ("1 2 1 2;0 0 1 1;0 1 2 3\n", {}, "data_format=numerical"),
        ("src\ttgt\n" + "a" * (MAX_LINE_LENGTH + 1), {}, "line 2: longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 50 else "",
)
def test_a_bad_table_is_named_with_its_line(content, options, message, read):
    with pytest.raises(UserError, match=f"rows.tsv.*{message}"):
        read(content, **options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 2 1 2;0 0 1;0 1 2 3", "equal length"),
        ("1 5000 1 2;0 0 1 1;0 1 2 3", "token id to be below 1001"),
        ("1 2 1 2;0 0 1 1;0 1 2 300", "position to be below 300"),
        ("1 2 1 2;0 7 1 1;0 1 2 3", "type id to be below 3"),
        ("1 -2 1 2;0 0 1 1;0 1 2 3", "negative"),
        ("5 2;0 0;0 1", "expected a BOS"),
        ("1 2 1;0 0 1;0 1 2", "expected a reply"),
        ("Hello\tHi", "set data_format"),
    ],
)
def test_a_bad_numerical_row_is_named_with_its_line(line, message, read):
    with pytest.raises(UserError, match=f"rows.tsv, line 2: .*{message}"):
        read(f"1 2 1 2;0 0 1 1;0 1 2 3\n{line}\n", data_format="numerical", valid_file=EXAMPLE / "train.numerical.tsv")


def test_a_vocabulary_that_a_spreadsheet_has_quoted(training, tmp_path):
    text = io.StringIO()
    csv.writer(text, delimiter="\t").writerows(
        line.split("\t") for line in TOKENIZER["vocab_path"].read_text().splitlines()
    )
    quoted = plan("train", **training | {"vocab_path": write(tmp_path / "vocab.txt", text.getvalue())})
    assert quoted.tokenizer.vocabulary == plan("train", **training).tokenizer.vocabulary


def as_windows_saves(text):
    return "\ufeff" + text.replace("\n", "\r\n") + "\r\n\r\n"


def test_vocabulary_json_and_file_list_from_windows(tmp_path):
    def evaluate(save):
        folder = tmp_path / save.__name__
        write(folder / "lists" / "rows.tsv", CLEAN)
        run(
            "evaluate",
            model="UnifiedTransformer",
            spm_model_file=TOKENIZER["spm_model_file"],
            vocab_path=write(folder / "vocab.txt", save(TOKENIZER["vocab_path"].read_text())),
            specials_path=write(folder / "specials.txt", save("[SEP]\n")),
            config_path=write(folder / "model.json", save(json.dumps(TINY, indent=2))),
            eval_file=write(folder / "lists" / "list", save("rows.tsv\n\n./data/example/valid.tsv\n")),
            file_format="filelist",
            save_path=folder,
        ).ok()
        return evaluation(folder)

    assert evaluate(as_windows_saves) == evaluate(str)
    assert evaluation(tmp_path / "str")["examples_num"] == 72


def rows_of(path, **reading):
    return [
        (row.context[0].text, row.reply.text) for row in RowReader([path], Reading(**reading)).read(lambda _, row: row)
    ]


def test_a_long_quoted_table_with_line_breaks(tmp_path):
    rows = [(f"q{index}", f"Steps:\n1. a\n2. b{index}") for index in range(400)]
    assert rows_of(write(tmp_path / "rows.tsv", spreadsheet(rows, delimiter="\t"))) == rows


@pytest.mark.parametrize(
    ("content", "reading"),
    [
        ('id,"Date, time",src,tgt\n1,x,a,café\n', {}),
        ("Src\tTgt\nSrc\tTgt\na\tcafé\n", {}),
        (json.dumps([{"note": "copy(n, src, dst)", "instruction": "a", "output": "café"}], indent=2), {}),
        ('{"instruction": "a", "output": "café"}\noops"}]}', {"skip_bad_rows": True}),
        ("src\ttgt\n" + "\n" * 70_000 + "a\tcafé\n", {"encoding": "cp1252"}),
        (gzip.compress(("src\ttgt\n" + "\n" * 70_000 + "a\tcafé\n").encode("cp1252")), {"encoding": "cp1252"}),
    ],
    ids=range(6),
)
def test_files_that_could_mislead(content, reading, tmp_path):
    assert rows_of(write(tmp_path / "rows", content), **reading) == [("a", "café")]


def test_a_spreadsheet_of_one_column(tmp_path):
    path = write(tmp_path / "rows.tsv", 'src\r\n"one\ntwo"\r\n"he said ""hi"""\r\nok')
    assert [row["src"] for _, row in Table(TextFile(path), ("src",))] == ["one\ntwo", 'he said "hi"', "ok"]


def test_quoting_that_could_be_text_is_reported_with_its_remedy(tmp_path):
    path = write(tmp_path / "rows.tsv", 'src\ttgt\n"Hello, friend"\tHi\n')
    reader = RowReader([path], Reading())
    assert list(reader.read(lambda _, row: row.context[0].text)) == ['"Hello, friend"']
    assert [count for remark, count in reader.remarks.items() if "data_format=csv" in remark] == [1]
    assert rows_of(path, data_format="csv") == [("Hello, friend", "Hi")]
