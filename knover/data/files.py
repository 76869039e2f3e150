"""From the value of a data option to the files that it names."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from knover.common.errors import UserError, excerpt
from knover.common.paths import locate
from knover.common.reading import read_entries
from knover.data.hub_data import HubAddress, download_split, hub_address, pinned
from knover.data.selection import SelectedPath, Selection, parse_selection

DEFAULT_TAG = "valid"

_PURPOSES = {"valid_file": "validation", "eval_file": "test", "infer_file": "test"}
_TAGGED = re.compile(r"(?!hf://)([^/:\[]+):(.+)")
_MOST_MISSING_FILES_NAMED = 5


def expand(option: str, value: str, file_format: str, folders: Sequence[Path], encoding: str) -> list[Path]:
    """Each line of `value` is a source, with an optional split and slice. A YAML list gives several lines."""
    paths: list[Path] = []
    for line in filter(None, value.split("\n")):
        source, selection = _parse(line, folders, _PURPOSES.get(option, "train"))
        try:
            if address := _on_the_hub(source, file_format, folders):
                files, selection = download_split(address, selection)
            else:
                files = _local_files(source, file_format, folders, encoding)
        except UserError as error:
            raise UserError(*(f"{option}: {problem}" for problem in error.problems)) from None
        if selection.is_sliced:
            selection = selection._replace(shards=tuple(files))
        paths += [SelectedPath.of(path, selection) for path in files]
    return paths


def source_text(path: str, subset: str = "", split: str = "", revision: str = "", is_hub: bool = False) -> str:
    """A line for a data option. `subset` may be a file or a pattern, and `split` may end in a slice."""
    source = str(HubAddress(path, revision, subset)) if is_hub else path
    return f"{source}#{split}" if split else source


def split_tagged(valid_file: str, folders: Sequence[Path]) -> list[tuple[str, str]]:
    """`a.tsv,hard:b.tsv` is [("valid", "a.tsv"), ("hard", "b.tsv")]."""
    if os.path.exists(locate(valid_file, folders)):  # a path may itself hold a comma or a colon
        return [(DEFAULT_TAG, valid_file)]
    items = []
    for item in filter(None, map(str.strip, valid_file.split(","))):
        tagged = _TAGGED.fullmatch(item)
        tag, path = tagged.groups() if tagged else (DEFAULT_TAG, item)
        if tag == "train":
            raise UserError("valid_file: the tag train is taken by the training steps. Choose another tag.")
        items.append((tag, path.strip()))
    if not items:
        raise UserError(f"valid_file: {excerpt(valid_file)} names no file. Write [tag:]path.")
    return items


def deciding_tag(tags: Collection[str]) -> str:
    """The tag of the validation set that picks the best checkpoint."""
    return DEFAULT_TAG if DEFAULT_TAG in tags else next(iter(tags))


def absolute(value: str, file_format: str, folders: Sequence[Path]) -> str:
    """A value that names the same files from any working directory, and at any later time."""
    lines = []
    for line in filter(None, value.split("\n")):
        source, selection = _parse(line, folders)
        if address := _on_the_hub(source, file_format, folders):
            source = str(pinned(address))
        elif file_format == "glob":
            folder = next((folder for folder in folders if glob.glob(source, root_dir=folder, recursive=True)), Path())
            source = os.path.join(glob.escape(os.path.abspath(folder)), source)
        else:
            source = os.path.abspath(locate(source, folders))
        lines.append(source + selection.suffix)
    return "\n".join(lines)


def _parse(line: str, folders: Sequence[Path], purpose: str = "train") -> tuple[str, Selection]:
    if os.path.exists(locate(line, folders)):  # a file's name may itself hold a #
        return line, Selection(purpose)
    return parse_selection(line, purpose)


def _on_the_hub(source: str, file_format: str, folders: Sequence[Path]) -> HubAddress | None:
    if source.startswith("hf://") or (file_format == "file" and not os.path.exists(locate(source, folders))):
        return hub_address(source)
    return None


def _local_files(source: str, file_format: str, folders: Sequence[Path], encoding: str) -> list[Path]:
    if file_format == "glob":
        return _matching_files(source, folders)
    path = locate(source, folders)
    if os.path.isdir(path):
        raise UserError(f"{path} is a folder. Name a file, or a pattern with file_format=glob.")
    if not os.path.exists(path):
        hint = "For a pattern, set file_format=glob." if "*" in source else "Check the path."
        raise UserError(f"{path} does not exist. {hint}")
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    return _listed_files(path, folders, encoding) if file_format == "filelist" else [path]


def _matching_files(pattern: str, folders: Sequence[Path]) -> list[Path]:
    for folder in folders:
        names = sorted(glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True))
        if paths := [folder / name for name in names if (folder / name).is_file()]:
            return paths
    raise UserError(f"no file matches {pattern}. Check the pattern.")


def _listed_files(list_path: Path, folders: Sequence[Path], encoding: str) -> list[Path]:
    folders = [folders[0], list_path.parent, *folders[1:]]
    paths, problems = [], []
    for number, entry in read_entries(list_path, encoding):
        # Windows copies a path with quote marks and backslashes.
        spellings = (locate(name, folders) for name in (entry, entry.strip('"').replace("\\", "/")))
        if path := next(filter(os.path.isfile, spellings), None):
            paths.append(path)
        elif "\t" in entry or entry.lower() == "src" or entry[0] in "[{":
            raise UserError(f"{list_path} holds data, not file names. Set file_format=file.")
        elif not entry.startswith("#"):
            problems.append(f"{list_path}, line {number}: {excerpt(entry, 200)} does not exist. Check the path.")
            if len(problems) == _MOST_MISSING_FILES_NAMED:
                break
    if problems:
        raise UserError(*problems)
    if not paths:
        raise UserError(f"{list_path} is empty. List one data file on each line.")
    return paths
