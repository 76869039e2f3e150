"""From files to passages."""

import gzip
import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knover.common.errors import UserError
from knover.config.document_options import DocumentOptions
from knover.retrieval.cache import IndexCache
from knover.retrieval.corpus import read_passages
from knover.retrieval.passages import count_words, split_text
from knover.retrieval.terms import is_english
from tests.support import write

MARKDOWN = """# Kettle

It boils **water**, see [the shop](https://example.com/shop) and [below](#care).

## Care

1. Unplug it.
2. Rinse it.

```sh
# not a heading
  descale --now
```

### Parts

| Part | Price |
|---|---|
| Lid | 4 |

## Care

Again.

## Coming soon
"""
HTML = """<html><head><title>Kettle | Shop</title><style>p {}</style></head><body><nav>Home</nav>
<h1>Kettle</h1><p>It boils <b>water</b>, see <a href="https://example.com/shop">the shop</a>
   and <a href="#care">below</a>.<script>track()</script>
<h2>Care</h2><ol><li>Unplug it.<li>Rinse it.</ol><pre># not a heading\n  descale --now</pre>
<h3>Parts</h3><table><tr><th>Part<th>Price<tr><td>Lid<td>4</table>
<h2>Care</h2></body></html>Again.<h2>Coming soon</h2>"""
SECTIONS = [
    ("kettle", "Kettle", "It boils water, see the shop (https://example.com/shop) and below."),
    ("care", "Kettle > Care", "1. Unplug it.\n2. Rinse it.\n\n# not a heading\n  descale --now"),
    ("parts", "Kettle > Care > Parts", "Part: Lid; Price: 4"),
    ("care-1", "Kettle > Care", "Again."),
    ("coming-soon", "Kettle", "Coming soon"),
]
FAQ = [{"id": 7, "category": "Kettle", "question": "Is it loud?", "answer": "No.", "colour": "red"}]


@pytest.fixture
def read(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("knover"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("knover"), "propagate", False)

    def read(path, **options):
        return read_passages(DocumentOptions(documents=str(path), **options), IndexCache(tmp_path / "cache.sqlite"))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", MARKDOWN),
        ("a.MD", MARKDOWN.replace("\n", "\r\n").encode("utf-16")),
        ("a.md.gz", gzip.compress(MARKDOWN.encode("utf-8-sig"))),
        ("a.html", HTML),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_each_passage_keeps_its_titles(tmp_path, read, name, content):
    found = [(passage.id, passage.title, passage.text) for passage in read(write(tmp_path / name, content))]
    assert found == [(f"{name}#{anchor}", title, text) for anchor, title, text in SECTIONS]


def test_a_placeholder_or_a_colour_code_costs_no_text(tmp_path, read):
    path = write(tmp_path / "a.md", "Add a <script> tag for <your key>.<br>\x1b[32mThen\xa0<b>save</b>.\x1b[0m")
    assert read(path)[0].text == "Add a <script> tag for <your key>.\nThen save."


def test_where_a_documents_title_comes_from(tmp_path, read):
    write(tmp_path / "d" / "a.md", "---\ntitle: Returns\n---\n## When\nWithin a month.")
    write(tmp_path / "d" / "b.html", '<meta charset="gb2312"><title>退货</title>三十天内。'.encode("gbk"))
    write(tmp_path / "d" / "opening_hours.txt", "Nine to five.\n\nSundays\n-------\nClosed.")
    assert [passage.titled_text for passage in read(tmp_path / "d")] == [
        "Returns > When: Within a month.",
        "退货: 三十天内。",
        "opening hours: Nine to five.",
        "opening hours > Sundays: Closed.",
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("f.csv", "ID;Category;Question;Answer;colour\n7.0;Kettle;Is it loud?;No.;red\n"),
        ("f.tsv", "id\tcategory\tq\ta\tcolour\n7\tKettle\tIs it loud?\tNo.\tred\n"),
        ("f.jsonl", json.dumps(FAQ[0])),
        ("f.json", json.dumps({"faq": FAQ}, indent=1)),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_entries(tmp_path, read, name, content):
    (passage,) = read(write(tmp_path / name, content))
    assert (passage.id, passage.titled_text) == ("7", "Kettle: Is it loud?\nNo.\ncolour: red")


def test_every_sheet_of_a_workbook_is_read(tmp_path, read, caplog):
    book = pytest.importorskip("openpyxl").Workbook()
    for sheet, answer in ((book.active, "No."), (book.create_sheet("More"), "Yes.")):
        sheet.append(["问题", "答案"])
        sheet.append(["Loud?", answer])
    book.create_sheet("Empty")
    book.save(tmp_path / "f.xlsx")
    assert [(item.id, item.text) for item in read(tmp_path / "f.xlsx")] == [
        ("f.xlsx#1", "Loud?\nNo."),
        ("f.xlsx#2", "Loud?\nYes."),
    ]
    assert not caplog.text


def test_columns_with_other_names(tmp_path, read):
    path = write(tmp_path / "f.csv", "Frage,Antwort,Datum\nLaut?,Nein.,2020\n")
    with pytest.raises(UserError, match=r"f.csv, line 1.*'Frage'.*document_fields"):
        read(path)
    assert read(path, document_fields="question=frage,text=antwort,ignore=datum")[0].text == "Laut?\nNein."


def test_whatever_is_not_read_is_named_in_every_job(tmp_path, read, caplog):
    folder = tmp_path / "d"
    write(folder / "good.jsonl", '{"text": "Fine."}\n{"text": \n{"title": "Only"}\n')
    write(folder / "manual.pdf", b"%PDF")
    write(folder / "deep" / "latin.txt", "café".encode("cp1252"))
    write(folder / "empty.md", "\n")
    write(folder / ".git" / "HEAD", "ref")
    (folder / "gone.md").symlink_to("nowhere")
    (folder / "deep" / "loop").symlink_to(folder)
    for _ in range(2):
        caplog.clear()
        assert [passage.text for passage in read(folder)] == ["Fine."]
        for words in ("good.jsonl, line 2", "line 3", "manual.pdf", "latin.txt", "empty.md", "gone.md"):
            assert words in caplog.text
    assert "document_encoding=gbk" in caplog.text
    assert [passage.text for passage in read(folder, document_encoding="cp1252")] == ["café", "Fine."]


@given(st.text("ab .\n。字,_", max_size=200), st.integers(1, 12))
def test_splitting_loses_nothing_and_keeps_to_the_limit(text, limit):
    pieces = split_text(text, limit)
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(0 < count_words(piece) <= limit for piece in pieces)


def test_paragraphs_and_then_sentences_stay_whole():
    text = "One two.\n\nThree four.\n\nA b c d. E f g h. I j."
    assert split_text(text, 8) == ["One two.\n\nThree four.", "A b c d.", "E f g h. I j."]
    assert split_text("我们九点开门。周日休息。", 8) == ["我们九点开门。", "周日休息。"]


def test_the_language_that_chooses_the_encoder():
    assert is_english(["You can send it back within 30 days."])
    assert not is_english(["三十天内可以退货。 See the FAQ."])
    assert not is_english(["Sie können jede Bestellung innerhalb von dreißig Tagen zurückschicken."])
