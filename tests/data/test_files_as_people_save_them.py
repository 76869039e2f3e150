import csv
import gzip
import io
import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.common.reading import MAX_LINE_LENGTH
from knover.data.data_file import DataFile
from knover.data.delimited import csv_line, is_plain_in_tsv, quoted_tsv_line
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
    "in a Markdown code block": f"```tsv\n{CLEAN}```\n",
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
    assert [list(row.values()) for _, row in Table(DataFile(path), ("src",))] == rows


cells = st.text(' ab,;"\n\té', min_size=1).map(lambda text: f"x{text}x")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=5), st.sampled_from(",;"))
def test_whatever_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = write(tmp_path_factory.mktemp("table") / "rows.csv", spreadsheet(rows, delimiter=delimiter))
    assert [tuple(row.values()) for _, row in Table(DataFile(path), ("src",))] == rows


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN + "only one cell\n", {}, "line 4: expected 2 cells"),
        (CLEAN + "a\tb\tc\n", {}, "line 4: expected 2 cells"),
        (CLEAN.encode("cp1252"), {}, "line 2: byte 0xe9 is not UTF-8"),
        (CLEAN.encode("utf-16-le"), {}, "line 1: byte 0x00"),
        (gzip.compress((EXAMPLE / "train.tsv").read_bytes())[:-200], {}, "truncated gzip"),
        (b"PK\x03\x04...", {}, "workbook"),
        ("version https://git-lfs.github.com/spec/v1\nsize 12\n", {}, "Git LFS pointer.*git lfs pull"),
        (b"\xd0\xcf\x11\xe0...", {}, "Save it as .xlsx"),
        (b"\x28\xb5\x2f\xfd...", {}, "zstd"),
        ("", {}, "is empty"),
        ("src\ttgt\n", {}, "has no rows"),
        ("Hi\tHello\n", {}, "line 1: expected a header"),
        ("id,who,line\n1,user,Hi\n1,bot,Yes\n", {}, "line 1: expected a header.*id, who, line"),
        ("src\ttgt\nHi\0\tYes\n", {}, "line 2: byte 0x00 is not text. Remove it"),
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
        (row.context[0].content, row.reply.content)
        for row in RowReader([path], Reading(**reading)).read(lambda _, row: row)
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
        (("src\ttgt\n" + "\n" * 70_000 + "a\tcafé\n").encode("cp1252"), {"encoding": "cp1252"}),
        (gzip.compress(("src\ttgt\n" + "\n" * 70_000 + "a\tcafé\n").encode("cp1252")), {"encoding": "cp1252"}),
    ],
    ids=range(6),
)
def test_files_that_could_mislead(content, reading, tmp_path):
    assert rows_of(write(tmp_path / "rows", content), **reading) == [("a", "café")]


def cells_of(path, **options):
    return [list(row.values()) for _, row in Table(DataFile(path), ("src",), **options)]


def test_a_named_encoding_means_what_it_says(tmp_path):
    path = write(tmp_path / "rows.tsv", "src\ttgt\n谢谢\t谢谢\n".encode("gbk"))  # valid UTF-8 too, by accident
    assert rows_of(path, encoding="gbk") == [("谢谢", "谢谢")]
    assert rows_of(write(path, "src\ttgt\na\té\n".encode("utf-16-le")), encoding="utf-16-le") == [("a", "é")]
    with pytest.raises(UserError, match=r"line 2: byte 0xe9 is not ASCII text. Set encoding"):
        rows_of(write(path, b"src\ttgt\na\t\xe9\n"), encoding="ascii")


@pytest.mark.parametrize("saved_as", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_overrides_the_named_encoding(saved_as, tmp_path):
    path = write(tmp_path / "rows.tsv", "src\ttgt\n谢谢\té\n".encode(saved_as))
    assert rows_of(path, encoding="gbk") == [("谢谢", "é")]


def test_a_spreadsheet_of_one_column(tmp_path):
    path = write(tmp_path / "rows.tsv", 'src\r\n"one\ntwo"\r\n"he said\n""hi"""\r\nok')
    assert cells_of(path, is_csv=True) == [["one\ntwo"], ['he said\n"hi"'], ["ok"]]
    # The first cell could as well be two rows with a stray quote mark each.
    remarks = Counter()
    assert cells_of(path, remarks=remarks) == [['"one'], ['two"'], ['he said\n"hi"'], ["ok"]]
    assert [count for remark, count in remarks.items() if "data_format=csv" in remark] == [1]


def test_quoting_that_could_be_text_is_reported(tmp_path):
    remarks = Counter()
    path = write(tmp_path / "rows.tsv", 'src\ttgt\n"Hello, friend"\tHi\n"Hello, friend"\tHi, you\n')
    assert cells_of(path, remarks=remarks) == [["Hello, friend", "Hi"], ['"Hello, friend"', "Hi, you"]]
    assert [count for remark, count in remarks.items() if "without those quote marks" in remark] == [1]


plain_cells = st.lists(st.sampled_from(['"', '""', "a", ",", " b"]), min_size=1, max_size=4).map("".join)


@given(st.lists(st.tuples(plain_cells, plain_cells).map("\t".join), min_size=2, max_size=5))
def test_a_row_s_text_does_not_depend_on_the_other_rows(tmp_path_factory, lines):
    path = tmp_path_factory.mktemp("table") / "rows.tsv"

    def read(lines):
        return cells_of(write(path, "\n".join(["src\ttgt", *lines])))

    assert read(lines) == [row for line in lines for row in read([line])]


@given(st.lists(st.tuples(cells, cells).filter(lambda row: not any("\t" in c and "\n" in c for c in row)), max_size=5))
def test_whatever_a_spreadsheet_saves_with_tabs_is_read_back(tmp_path_factory, rows):
    path = write(tmp_path_factory.mktemp("table") / "rows.tsv", spreadsheet(rows, delimiter="\t"))
    assert cells_of(path) == list(map(list, rows))


risky_cells = st.text("=+-@'\t\n \",;a", max_size=5).map(lambda text: text + "1")


@given(st.lists(st.lists(risky_cells, min_size=2, max_size=2), min_size=1, max_size=4))
def test_written_cells_are_never_formulas_and_read_back_unchanged(tmp_path_factory, rows):
    folder, table = tmp_path_factory.mktemp("table"), [["src", "tgt"], *rows]
    text = "\n".join(map(csv_line, table))
    for row in csv.reader(io.StringIO(text)):
        assert not any(cell.startswith("\t") or cell.lstrip().startswith(tuple("=+-@")) for cell in row)
    assert cells_of(write(folder / "rows.csv", text)) == rows
    to_line = "\t".join if all(map(is_plain_in_tsv, table)) else quoted_tsv_line
    assert cells_of(write(folder / "rows.tsv", "\n".join(map(to_line, table)))) == rows
