"""The sections of Markdown, HTML and plain text. Markdown is rendered to HTML, so one walk serves both."""

import html
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lxml.etree
import lxml.html
import yaml
from markdown_it import MarkdownIt

from knover.common.errors import UserError
from knover.common.reading import TextFile
from knover.retrieval.passages import Section

_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_NOT_CONTENT = ("head", "script", "style", "template", "nav", "svg", "noscript")
_PARAGRAPHS = {"p", "div", "ul", "ol", "dl", "table", "blockquote", "section", "article", "details", "figure", "hr"}
_PARAGRAPHS |= {"header", "footer", "main", "aside", "address", "form", "fieldset"}
_LINES = {"li", "dt", "dd", "br", "summary", "caption", "figcaption", "option", "legend"}
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)\n---[ \t]*(\n|$)", re.DOTALL)
_DECLARED_ENCODING = re.compile(rb"""<meta[^>]+charset\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
_UNDERLINED = re.compile(r"^(?:[=~-]{3,}\n)?(?P<title>\S.*)\n(?P<mark>[=~-])(?P=mark){2,}[ \t]*$", re.MULTILINE)
_COLOUR_CODE = re.compile("\x1b\\[[0-9;]*m")
_INLINE_TAG = re.compile(r"<!--|</?(a|b|br|code|del|em|i|img|kbd|li|mark|ol|p|span|strong|sub|sup|u|ul)[\s/>]", re.I)
_MARKDOWN = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])


class _Outline:
    """Gathers text under the headings that are open."""

    def __init__(self, title: str, is_from_name: bool) -> None:
        """A title that is only the file's name gives way to a top-level heading that opens the file."""
        self._title = title
        self._is_from_name = is_from_name
        self._sections: list[Section] = []
        self._headings: list[tuple[int, str]] = []
        self._anchor = ""
        self._anchors: Counter[str] = Counter()
        self._parts: list[str] = []
        self._break = ""
        self._marker = ""

    def add_text(self, text: str) -> None:
        """Inline text, whose white space is single spaces."""
        if self._break or not self._parts or self._parts[-1].endswith(" "):
            text = text.lstrip(" ")
        self.add_verbatim(text)

    def add_verbatim(self, text: str) -> None:
        if text:
            self._parts += [self._break, self._marker, text]
            self._break = self._marker = ""

    def add_break(self, separator: str) -> None:
        """Of several breaks in a row, the longest stays."""
        self._break = max(self._break, separator, key=len)

    def add_marker(self, marker: str) -> None:
        """What the next text starts with, as an item of a list."""
        self._marker = marker

    def add_heading(self, level: int, title: str, anchor: str = "") -> None:
        self._end_section(next_level=level)
        if level == 1 and not self._headings and not self._sections and self._is_from_name:
            self._title = ""
        self._headings = [heading for heading in self._headings if heading[0] < level] + [(level, title)]
        anchor = anchor or re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")  # as on GitHub
        self._anchor = f"{anchor}-{self._anchors[anchor]}" if self._anchors[anchor] else anchor
        self._anchors[anchor] += 1

    def finish(self) -> list[Section]:
        self._end_section(next_level=0)
        return self._sections

    def _end_section(self, next_level: int) -> None:
        titles = tuple(dict.fromkeys(filter(None, [self._title, *(title for _, title in self._headings)])))
        text = "\n".join(line.rstrip() for line in "".join(self._parts).split("\n")).strip("\n")
        if text:
            self._sections.append(Section(titles, text, self._anchor))
        elif self._headings and next_level <= self._headings[-1][0]:  # no passage would keep this heading
            self._sections.append(Section(titles[:-1], titles[-1], self._anchor))
        self._parts, self._break = [], ""


def text_sections(path: Path, encoding: str) -> list[Section]:
    """A line that is underlined with =, - or ~ is a heading, as in reStructuredText."""
    text = _read(path, encoding)
    outline, marks, position = _Outline(_title_from_name(path), is_from_name=True), "", 0
    for heading in _UNDERLINED.finditer(text):
        outline.add_verbatim(text[position : heading.start()])
        if heading["mark"] not in marks:
            marks += heading["mark"]
        outline.add_heading(marks.index(heading["mark"]) + 1, heading["title"].strip())
        position = heading.end()
    outline.add_verbatim(text[position:])
    return outline.finish()


def markdown_sections(path: Path, encoding: str) -> list[Section]:
    text, title = _read(path, encoding).lstrip("\n"), ""
    if (found := _FRONT_MATTER.match(text)) and (settings := _as_mapping(found[1])):
        text, title = text[found.end() :], str(settings.get("title") or "")
    return _sections(path, _parse(path, _MARKDOWN.render(text)), title)


def html_sections(path: Path, encoding: str) -> list[Section]:
    with path.open("rb") as file:
        declared = _DECLARED_ENCODING.search(file.read(1024))
    if declared and not encoding:
        encoding = declared[1].decode().lower()
        # Browsers read these names as the wider encodings that such pages really use.
        encoding = {"iso-8859-1": "cp1252", "us-ascii": "cp1252", "gb2312": "gb18030"}.get(encoding, encoding)
    try:
        root = _parse(path, _read(path, encoding))
    except LookupError:
        raise UserError(f"{path} declares the unknown encoding {encoding}. Save it as UTF-8.") from None
    # A page's <title> mostly repeats its first heading, with the site's name.
    has_heading = root.find(".//h1") is not None
    return _sections(path, root, "" if has_heading else _one_line(root.findtext("head/title") or ""))


def _read(path: Path, encoding: str) -> str:
    text = "\n".join(line.rstrip() for _, line in TextFile(path, encoding))
    return _COLOUR_CODE.sub("", text).replace("\xa0", " ")


def _inline_html(renderer: Any, tokens: Sequence[Any], index: int, *_: Any) -> str:
    """In a sentence, <name> is mostly a placeholder. As a tag it would vanish, and <script> would hide the rest."""
    tag: str = tokens[index].content
    return tag if _INLINE_TAG.match(tag) else html.escape(tag)


_MARKDOWN.add_render_rule("html_inline", _inline_html)


def _as_mapping(text: str) -> dict[str, Any]:
    try:
        value = yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError):  # it is text between two rules
        return {}
    return value if isinstance(value, dict) else {}


def _title_from_name(path: Path) -> str:
    name = path.name.encode(errors="replace").decode()  # it need not be UTF-8
    return re.sub("[_-]", " ", Path(name.removesuffix(".gz")).stem)


def _parse(path: Path, page: str) -> Any:
    parser = lxml.html.HTMLParser(encoding="utf-8", remove_comments=True, remove_pis=True, huge_tree=True)
    # The parser would drop whatever follows a stray </html>, and fail on an empty page.
    page = re.sub(r"</(body|html)\s*>", "", page, flags=re.IGNORECASE) + "<p></p>"
    root = lxml.html.document_fromstring(page.encode(), parser)
    for error in parser.error_log.filter_from_fatals():
        raise UserError(f"{path}, line {error.line}: the HTML cannot be read ({error.message}). Simplify it.")
    return root


def _sections(path: Path, root: Any, title: str) -> list[Section]:
    outline = _Outline(title or _title_from_name(path), is_from_name=not title)
    lxml.etree.strip_elements(root, *_NOT_CONTENT, with_tail=False)
    _spell_out_links_and_images(root)
    walk = lxml.etree.iterwalk(root, events=("start", "end"))
    for event, element in walk:
        tag = element.tag
        if tag in _PARAGRAPHS or tag == "pre":
            is_in_a_list = element.getparent().tag in ("li", "dd")
            outline.add_break("\n" if is_in_a_list else "\n\n")
        elif tag in _LINES or tag in ("tr", "td", "th"):
            outline.add_break("\n")
        if event == "end":
            outline.add_text(_spaced(element.tail))
        elif tag in _HEADINGS and (heading := _one_line(element.text_content()).strip("¶#\u200b ")):
            outline.add_heading(_HEADINGS[tag], heading, element.get("id", ""))
            walk.skip_subtree()
        elif tag == "pre":
            outline.add_verbatim(element.text_content().strip("\n"))
            walk.skip_subtree()
        elif tag == "table" and _has_header(element):
            outline.add_verbatim("\n".join(_table_lines(element)))
            walk.skip_subtree()
        else:
            if tag == "li":
                outline.add_marker(_list_marker(element))
            outline.add_text(_spaced(element.text))
    return outline.finish()


def _spell_out_links_and_images(root: Any) -> None:
    """A reply may have to give an address. One inside the site means nothing without its page."""
    for link in root.iter("a"):
        address = link.get("href", "")
        if address.startswith(("http://", "https://", "mailto:")):
            address = address.removeprefix("mailto:")
            if address not in link.text_content():
                link.tail = f" ({address}){link.tail or ''}"
    for image in root.iter("img"):
        image.tail = image.get("alt", "") + (image.tail or "")


def _list_marker(item: Any) -> str:
    parent = item.getparent()
    if parent.tag != "ol":
        return "- "
    start = parent.get("start", "1")
    before = item.getprevious()
    number = int(start) if start.isdecimal() and len(start) < 10 else 1
    if before is not None and before.get("value", "").isdecimal():
        number = int(before.get("value")[:9]) + 1
    item.set("value", str(number))
    return f"{number}. "


def _rows(table: Any) -> list[Any]:
    rows: list[Any] = table.xpath("tr | */tr")
    return rows


def _has_header(table: Any) -> bool:
    """Otherwise the table may only lay out a page, and is walked like any other element."""
    rows = _rows(table)
    return len(rows) > 1 and len(rows[0]) > 0 and all(cell.tag == "th" for cell in rows[0])


def _table_lines(table: Any) -> Iterator[str]:
    """Each row names its columns, so that it makes sense in any passage."""

    def cells(row: Any) -> list[str]:
        for inner in row.iter("br", "p", "li", "td"):
            inner.tail = " " + (inner.tail or "")
        return [_one_line(cell.text_content()) for cell in row]

    yield from (_one_line(caption.text_content()) for caption in table.findall("caption"))
    header, *rows = map(cells, _rows(table))
    for row in rows:
        names = header if len(row) == len(header) else [""] * len(row)  # merged cells shift the others
        yield "; ".join(f"{name}: {cell}" if name else cell for name, cell in zip(names, row, strict=True) if cell)


def _spaced(text: str | None) -> str:
    """Outside <pre>, a run of white space is one space."""
    return re.sub(r"\s+", " ", text or "")


def _one_line(text: str) -> str:
    return _spaced(text).strip()
