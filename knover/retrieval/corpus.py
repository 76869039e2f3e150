"""From the value of `documents` to its passages."""

import json
import logging
import os
from dataclasses import dataclass, field
from pathlib import Path

from knover.common.errors import UserError, counted, some_of
from knover.common.progress import progress_bar
from knover.config.document_options import DocumentOptions
from knover.data.batching import chunks
from knover.data.digests import file_digest
from knover.retrieval.cache import IndexCache, key_of
from knover.retrieval.entries import EntryFields, entry_sections
from knover.retrieval.passages import Passage, Section, passages_of

logger = logging.getLogger(__name__)

_SUFFIXES = {
    "markdown": (".md", ".markdown", ".mdx"),
    "html": (".html", ".htm", ".xhtml"),
    "text": (".txt", ".text", ".rst", ""),
    "entries": (".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".ndjson", ".parquet", ".arrow"),
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes}
_WHAT_IS_READ = "Markdown, text, HTML, CSV, TSV, XLSX, JSON, JSON Lines or Parquet"
_MOST_NAMED = 30
_FILES_PER_WRITE = 200


@dataclass
class DocumentFiles:
    paths: dict[str, Path] = field(default_factory=dict)
    """Each file to read, by its name relative to the folder."""
    problems: list[str] = field(default_factory=list)
    """What is not read, and why."""
    hidden: list[str] = field(default_factory=list)


def find_documents(value: str) -> DocumentFiles:
    """Raises UserError if there is nothing to read."""
    root, files = Path(value), DocumentFiles()
    if not os.path.exists(root):
        raise UserError(f"documents: {root} does not exist. Name a folder or a file.")
    found = _walk(root, files) if root.is_dir() else {root.name: root}
    unknown = []
    for name, path in sorted(found.items()):
        name = name.encode(errors="replace").decode()  # a file's name need not be UTF-8
        if not path.is_file():
            files.problems.append(f"{path} is left out: it is a broken link, a pipe or a device.")
        elif _kind(path):
            files.paths[name] = path
        else:
            unknown.append(name)
    if unknown:
        files.problems.append(
            f"{counted(len(unknown), 'file')} of another kind cannot be read: {some_of(unknown, _MOST_NAMED)}. "
            f"Convert any that you need to {_WHAT_IS_READ}."
        )
    if not files.paths:
        raise UserError(" ".join([f"documents: {root} has no file to read.", *files.problems]))
    return files


def _walk(root: Path, files: DocumentFiles) -> dict[str, Path]:
    def note(error: OSError) -> None:
        files.problems.append(f"Cannot read {error.filename}: {error.strerror}. It is left out.")

    found, seen = {}, set()
    for folder, subfolders, names in os.walk(root, onerror=note, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:  # a link may lead back
            subfolders.clear()
            continue
        seen.add(real)
        # "~$" starts the lock file of a workbook that is open.
        hidden = {name for name in (*subfolders, *names) if name.startswith((".", "~$"))}
        files.hidden += [Path(folder, name).relative_to(root).as_posix() for name in sorted(hidden)]
        subfolders[:] = sorted(set(subfolders) - hidden)
        for name in set(names) - hidden:
            found[Path(folder, name).relative_to(root).as_posix()] = Path(folder, name)
    return found


def _kind(path: Path) -> str | None:
    return _KINDS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_passages(options: DocumentOptions, cache: IndexCache) -> list[Passage]:
    """Only the files whose content is new to the cache are parsed. Whatever is left out gets a warning, each time."""
    files = find_documents(options.documents)
    passages: list[Passage] = []
    problems = files.problems
    settings = (options.document_fields, options.document_encoding, options.max_passage_len)
    with progress_bar("read documents", total=len(files.paths), unit="file") as bar:
        for names in chunks(files.paths, _FILES_PER_WRITE):
            keys = {}
            for name in names:
                try:
                    keys[name] = key_of("passages", name, file_digest(files.paths[name]), settings)
                except OSError as error:
                    problems.append(f"Cannot read {files.paths[name]}: {error.strerror}. It is left out.")
            cached, fresh = cache.get(list(keys.values())), {}
            for name, key in keys.items():
                if key in cached:
                    stored = json.loads(cached[key])
                    passages += [Passage(own_id, name, tuple(titles), *rest) for own_id, _, titles, *rest in stored]
                else:
                    own, own_problems = _read_file(name, files.paths[name], options)
                    passages += own
                    problems += own_problems
                    if not own_problems:  # or the next job would not repeat them
                        fresh[key] = json.dumps(own).encode()
                bar.update()
            cache.put(fresh.items())
    if not passages:
        raise UserError(f"documents: {options.documents} has no text that can be read.", *problems[:_MOST_NAMED])
    for problem in problems:
        logger.warning(f"documents: {problem}")
    if files.hidden:
        logger.info(f"documents: hidden files and folders are not read: {some_of(files.hidden)}.")
    return passages


def _read_file(name: str, path: Path, options: DocumentOptions) -> tuple[list[Passage], list[str]]:
    problems: list[str] = []
    try:
        passages = list(passages_of(_sections(path, options, problems), name, options.max_passage_len))
    except UserError as error:
        problem = (
            str(error).replace(" encoding=", " document_encoding=").replace("Set encoding", "Set document_encoding")
        )
        return [], [f"{problem} The file is left out."]
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"{path} has {len(problems) - _MOST_NAMED:,} more such problems."]
    if not passages and not problems:
        problems.append(f"{path} has no text.")
    return passages, problems


def _sections(path: Path, options: DocumentOptions, problems: list[str]) -> list[Section]:
    from knover.retrieval import markup  # its parsers are slow to import, and planning does not need them

    kind, encoding = _kind(path), options.document_encoding
    if kind == "markdown":
        return markup.markdown_sections(path, encoding)
    if kind == "html":
        return markup.html_sections(path, encoding)
    if kind == "text":
        return markup.text_sections(path, encoding)
    return list(entry_sections(path, encoding, EntryFields(options.document_fields), problems))
