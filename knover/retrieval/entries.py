"""Documents that are rows of a table or JSON records, such as a sheet of questions and answers."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from knover.common.errors import UserError, did_you_mean, excerpt, some_of
from knover.data.data_file import DataFile
from knover.data.dialogue import RowError
from knover.data.parsing.names import is_blank, normal_form
from knover.data.records import RECORD_CONTAINERS, read_records
from knover.data.selection import HOW_TO_CHOOSE, SelectedPath, Selection
from knover.data.table import NoHeaderError, Table
from knover.data.workbook import sheet_names
from knover.retrieval.passages import Section

# Each of an entry's fields, with the names that files give it. Where a record has several, the first is that field.
_USUAL_NAMES = {
    "text": "answer content contents body passage page_content document response reply description answers a "
    "答案 回答 内容 正文",
    "question": "questions q query prompt 问题",
    "title": "name heading subject headline 标题 名称",
    "section": "category topic product chapter group 分类 类别",
    "id": "doc_id document_id passage_id faq_id uid 编号",
    "url": "link 链接",
    "ignore": "",
}
_HAS_WORDS = ("text", "question")
# What the table readers remark on, though it loses no text. Here every sheet is read.
_HARMLESS_REMARKS = ("from the sheet", "blank rows", "repeat the header", "as a spreadsheet saves", "the apostrophe")


class EntryFields:
    """Which column or key is which field. Raises UserError for a wrong value of document_fields."""

    def __init__(self, document_fields: str = "") -> None:
        names = []
        for item in filter(str.strip, document_fields.split(",")):
            ours, _, theirs = map(str.strip, item.partition("="))
            if ours not in _USUAL_NAMES or not theirs:
                raise UserError(
                    f"document_fields: expected one of {', '.join(_USUAL_NAMES)} and then your name for it, as in "
                    f"text=antwort, found {excerpt(item)}.{did_you_mean(ours, _USUAL_NAMES)}"
                )
            names.append((theirs.lower(), ours))
        for ours, others in _USUAL_NAMES.items():
            if ours != "ignore":
                names += [(theirs, ours) for theirs in (ours, *others.split())]
        self._meanings: dict[str, tuple[int, str]] = {}
        for priority, (theirs, ours) in enumerate(names):
            self._meanings.setdefault(normal_form(theirs), (priority, ours))
        self.header_names = ("text", "question", *(theirs for theirs, ours in names if ours != "ignore"))
        """A line that has one of these is a table's header."""

    def is_entry(self, value: Any) -> bool:
        if not isinstance(value, Mapping):
            return False
        return any(self._meaning(key)[1] in _HAS_WORDS and not _holds_objects(value[key]) for key in value)

    def section(self, record: Any, number: int) -> Section:
        """Any other column becomes a line of the text, after its name. Raises RowError."""
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, Mapping):
            raise RowError(f"expected an object with a text, found {excerpt(str(record))}.")
        texts = {key: _as_text(value) for key, value in record.items()}
        keys: dict[str, str] = {}
        for key in sorted(filter(texts.get, texts), key=self._meaning):
            keys.setdefault(self._meaning(key)[1], key)
        found = {ours: texts.pop(key) for ours, key in keys.items() if ours}
        lines = [found.get("question", ""), found.get("text", "")]
        lines += [f"{_as_text(key)}: {text}" for key, text in texts.items() if text and self._is_content(key)]
        titles = [" ".join(found[name].split()) for name in ("section", "title") if name in found]
        text = "\n".join(filter(None, lines))
        if not text:
            raise RowError("the entry has no text.")
        return Section(
            tuple(dict.fromkeys(titles)), text, str(number), as_id(found.get("id", "")), found.get("url", "")
        )

    def _meaning(self, key: str) -> tuple[int, str]:
        return self._meanings.get(normal_form(key), (len(self._meanings), ""))

    def _is_content(self, key: str) -> bool:
        is_pandas_index = not key or key.lower().startswith("unnamed:")
        return not is_pandas_index and self._meaning(key)[1] != "ignore"


def as_id(text: str) -> str:
    """pandas writes a column of whole numbers as 1.0, 2.0 once it has held an empty cell."""
    text = text.strip()
    return text.removesuffix(".0") if text.removesuffix(".0").isdecimal() else text


def _holds_objects(value: Any) -> bool:
    return isinstance(value, Mapping) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _as_text(value: Any) -> str:
    if is_blank(value):
        return ""
    if isinstance(value, list):
        return "\n".join(filter(None, map(_as_text, value)))
    if isinstance(value, Mapping):
        return "; ".join(f"{_as_text(key)}: {_as_text(item)}" for key, item in value.items() if not is_blank(item))
    text = str(value).encode(errors="replace").decode()  # JSON lets half characters through
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines()).strip()


def entry_sections(path: Path, encoding: str, fields: EntryFields, problems: list[str]) -> Iterator[Section]:
    """A section for each entry. What cannot be read as one is added to `problems`."""
    remarks: Counter[str] = Counter()
    for number, (file, line, record) in enumerate(_records(path, encoding, fields, remarks, problems), 1):
        try:
            if isinstance(record, RowError):
                raise record
            yield fields.section(record, number)
        except RowError as error:
            problems.append(f"{path}, {file.place(line)} is left out: {error}")
    for remark, count in remarks.items():
        if count and not any(words in remark for words in _HARMLESS_REMARKS):
            problems.append(f"{path}: {count:,} {remark.replace(f' ({HOW_TO_CHOOSE})', '')}.")


def _records(
    path: Path, encoding: str, fields: EntryFields, remarks: Counter[str], problems: list[str]
) -> Iterator[tuple[DataFile, int, Any]]:
    whole = DataFile(path, encoding)
    if whole.container in RECORD_CONTAINERS:
        yield from ((whole, line, record) for line, record in read_records(whole, fields.is_entry, remarks))
        return
    if whole.has_json_name:
        raise UserError(f"{path} is not JSON, or is empty. Write an object with a text on each line.")
    files = [whole]
    if whole.container == "xlsx":
        files = [DataFile(SelectedPath.of(path, Selection(split=name))) for name in sheet_names(whole)]
    for file in files:
        try:
            table = Table(file, fields.header_names, remarks=remarks)
        except NoHeaderError as error:
            if error.cells:
                problems.append(
                    f"{path}, {file.place(error.line)}: expected a header with a column such as text, question or "
                    f"answer, found {some_of(map(excerpt, error.cells), 4)}, so the table is left out. "
                    "Add a header, or set document_fields, as in text=YOUR_COLUMN."
                )
            continue
        if table.title_lines:
            problems.append(
                f"{path}: what stands above the header, from {file.place(table.title_lines[0])}, is left out."
            )
        yield from ((file, line, row) for line, row in table)
