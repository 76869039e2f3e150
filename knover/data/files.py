"""From the value of a data option to the files that it names."""

import glob
import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from knover.common.errors import UserError, excerpt
from knover.common.paths import locate
from knover.common.reading import read_entries

DEFAULT_TAG = "valid"
_MOST_MISSING_FILES_NAMED = 5


def expand(option: str, value: str, file_format: str, folders: Sequence[Path], encoding: str) -> list[Path]:
    """A value of several lines, as a YAML list gives, names the files of each."""
    if "\n" in value:
        return [
            path for line in value.split("\n") if line for path in expand(option, line, file_format, folders, encoding)
        ]
    if file_format == "glob":
        return _matching_files(option, value, folders)
    path = locate(value, folders)
    if os.path.isdir(path):
        raise UserError(f"{option}: {path} is a folder. Name a file, or a pattern with file_format=glob.")
    if not os.path.exists(path):
        hint = "For a pattern, set file_format=glob." if "*" in value else "Check the path."
        raise UserError(f"{option}: {path} does not exist. {hint}")
    if not path.is_file():
        raise UserError(f"{option}: {path} is a pipe or a device, and data is read more than once. Save it to a file.")
    return _listed_files(option, path, folders, encoding) if file_format == "filelist" else [path]


def split_tagged(valid_file: str, folders: Sequence[Path]) -> list[tuple[str, str]]:
    """`a.tsv,hard:b.tsv` is [("valid", "a.tsv"), ("hard", "b.tsv")]."""
    if os.path.exists(locate(valid_file, folders)):  # a path may itself hold a comma or a colon
        return [(DEFAULT_TAG, valid_file)]
    items = []
    for item in filter(None, map(str.strip, valid_file.split(","))):
        tagged = re.fullmatch(r"([^/:]+):(.+)", item)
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
    """The same files, from any working directory."""
    if "\n" in value:
        return "\n".join(absolute(line, file_format, folders) for line in value.split("\n") if line)
    if file_format != "glob":
        return os.path.abspath(locate(value, folders))
    folder = next((folder for folder in folders if glob.glob(value, root_dir=folder, recursive=True)), Path())
    return os.path.join(glob.escape(os.path.abspath(folder)), value)


def _matching_files(option: str, pattern: str, folders: Sequence[Path]) -> list[Path]:
    for folder in folders:
        names = sorted(glob.glob(os.path.expanduser(pattern), root_dir=folder, recursive=True))
        if paths := [folder / name for name in names if (folder / name).is_file()]:
            return paths
    raise UserError(f"{option}: no file matches {pattern}. Check the pattern.")


def _listed_files(option: str, list_path: Path, folders: Sequence[Path], encoding: str) -> list[Path]:
    folders = [folders[0], list_path.parent, *folders[1:]]
    paths, problems = [], []
    for number, entry in read_entries(list_path, encoding):
        # Windows copies a path with quote marks and backslashes.
        spellings = (locate(name, folders) for name in (entry, entry.strip('"').replace("\\", "/")))
        if path := next(filter(os.path.isfile, spellings), None):
            paths.append(path)
        elif "\t" in entry or entry.lower() == "src" or entry[0] in "[{":
            raise UserError(f"{option}: {list_path} holds data, not file names. Set file_format=file.")
        elif not entry.startswith("#"):
            problems.append(
                f"{option}: {list_path}, line {number}: {excerpt(entry, 200)} does not exist. Check the path."
            )
            if len(problems) == _MOST_MISSING_FILES_NAMED:
                break
    if problems or not paths:
        raise UserError(*problems or [f"{option}: {list_path} is empty. List one data file on each line."])
    return paths
