"""Which files of a data set's repository hold which split, by the conventions of the Hugging Face hub."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from knover.common.errors import UserError, some_of

_DATA_SUFFIXES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".txt")
_NOT_DATA = {"config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}
_SHARD_NAME = re.compile(r"(?:^|/)(?P<split>\w+)-\d{5}-of-\d{5}[^/]*$")
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}


def files_by_split(
    name: str, files: Sequence[str], subsets: Sequence[dict[str, Any]], part: str
) -> dict[str, list[str]]:
    """`subsets` is the `configs` list of the data set's card. `part` names a subset, a folder or files, or is empty."""
    by_name = {str(subset.get("config_name", "default")): subset for subset in subsets}
    if part and part not in by_name:
        return _infer_splits(name, _matching(name, files, [f"{part}/**", part], list(by_name)))
    if not subsets:
        return _infer_splits(name, files)

    subset = by_name[part] if part else _default_subset(name, by_name)
    folder = PurePosixPath(subset.get("data_dir") or "")
    declared = subset.get("data_files")
    if not declared:
        return _infer_splits(name, _matching(name, files, [str(folder / "**")]))
    patterns: dict[str, list[str]] = defaultdict(list)
    for entry in declared if isinstance(declared, list) else [declared]:
        split, paths = (entry.get("split", "train"), entry.get("path")) if isinstance(entry, dict) else ("train", entry)
        patterns[str(split)] += [str(folder / str(path)) for path in (paths if isinstance(paths, list) else [paths])]
    return {split: _matching(name, files, of_split) for split, of_split in patterns.items()}


def _default_subset(name: str, by_name: dict[str, dict[str, Any]]) -> dict[str, Any]:
    for subset_name, subset in by_name.items():
        if subset.get("default") or subset_name == "default" or len(by_name) == 1:
            return subset
    raise UserError(f"{name} has the subsets {some_of(by_name, 20)}. Name one, as in {name}/{next(iter(by_name))}.")


def _matching(name: str, files: Sequence[str], patterns: list[str], subset_names: Sequence[str] = ()) -> list[str]:
    found = [file for pattern in map(_glob_regex, patterns) for file in files if pattern.fullmatch(file)]
    if not found:
        offered = f"subsets {some_of(subset_names, 20)}" if subset_names else f"files {some_of(files)}"
        raise UserError(f"{name} has nothing called {patterns[-1]}. It has the {offered}.")
    return list(dict.fromkeys(found))


def _glob_regex(pattern: str) -> re.Pattern[str]:
    """fnmatch would let a single * run over folders."""
    wildcards = {"**/": "(.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/|\*\*|\*|\?|\[\w[\w-]*\])", pattern)
    return re.compile("".join(wildcards.get(part, part) if i % 2 else re.escape(part) for i, part in enumerate(parts)))


def _infer_splits(name: str, files: Sequence[str]) -> dict[str, list[str]]:
    """By the names of shards, or else of folders, or else of files. Failing those, everything is `train`."""
    suffixes = {
        file: PurePosixPath(file.lower().removesuffix(".gz")).suffix
        for file in files
        if PurePosixPath(file).name not in _NOT_DATA and not any(part.startswith(".") for part in file.split("/"))
    }
    counts = Counter(suffixes.values())
    commonest = max(_DATA_SUFFIXES, key=counts.__getitem__)
    data_files = [file for file, suffix in suffixes.items() if suffix == commonest]
    if not data_files:
        raise UserError(
            f"{name} has no Parquet, Arrow, JSON, table or text files, only {some_of(files)}. Loading scripts are not "
            f"run. The hub converts many data sets to Parquet: try {name.partition('@')[0]}@refs/convert/parquet."
        )
    for split_of in (_split_of_shard, _split_of_folder, _split_of_file):
        splits: dict[str, list[str]] = defaultdict(list)
        for file in data_files:
            if split := split_of(file):
                splits[split].append(file)
        if splits:
            return splits
    return {"train": data_files}


def _split_of_shard(file: str) -> str | None:
    found = _SHARD_NAME.search(file)
    return found["split"] if found and found["split"] != "data" else None  # save_to_disk calls every shard "data"


def _split_of_folder(file: str) -> str | None:
    return _split_named_in(file.rpartition("/")[0])


def _split_of_file(file: str) -> str | None:
    return _split_named_in(file.rpartition("/")[2])


def _split_named_in(text: str) -> str | None:
    return next((_SPLIT_OF_WORD[word] for word in re.split(r"[-._ /\d]+", text) if word in _SPLIT_OF_WORD), None)
