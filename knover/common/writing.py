"""Writing files so that no reader ever sees half of one."""

import gzip
import io
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from knover.common.errors import Findings, UserError


@contextmanager
def explaining_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Free some space, or choose another place."
        ) from None


def check_output_path(option: str, path: Path, findings: Findings) -> None:
    """It is a file's if the option's name ends in _file, and otherwise a folder's."""
    existing = next(place for place in (path, *path.parents) if os.path.exists(place))
    must_be_a_file = existing == path and option.endswith("_file")
    if must_be_a_file and existing.is_dir():
        findings.problems.append(f"{option}: {existing} is a folder. Choose another path.")
    elif not must_be_a_file and not existing.is_dir():
        findings.problems.append(f"{option}: {existing} is a file. Choose another path.")
    elif not os.access(existing, os.W_OK):
        findings.problems.append(f"{option}: {existing} cannot be written to. Choose another path.")


def is_device(path: Path) -> bool:
    """Whether the path is a pipe or a device. /dev/stdout counts even if the shell redirects it to a file."""
    is_stream = os.path.abspath(path).startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/"))
    return path.exists() and (is_stream or not path.is_file())


@contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """Write UTF-8 text, compressed if the name ends in .gz. The file is renamed into place once complete."""
    with explaining_write_errors(path):
        if is_device(path):
            with path.open("a", encoding="utf-8") as device:
                yield device
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        target = Path(os.path.realpath(path))  # write through a symbolic link, and keep the link
        partial = target.with_name(f".{target.name}.partial")
        try:
            with ExitStack() as stack:
                stream: Any = stack.enter_context(partial.open("wb"))
                if path.suffix == ".gz":
                    stream = stack.enter_context(gzip.GzipFile("", "wb", fileobj=stream, mtime=0))
                yield stack.enter_context(io.TextIOWrapper(stream, encoding="utf-8", newline="\n"))
            sync_to_disk(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary path to build a folder at. It is then renamed to `path`, which must be absent or empty."""
    partial = path.absolute().with_name(f".{path.absolute().name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        with explaining_write_errors(path):
            partial.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def sync_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def metrics_json(metrics: Mapping[str, object], indent: int | None = None) -> str:
    """Strict JSON: a figure that is not finite becomes null."""
    return json.dumps(_finite(metrics), indent=indent, ensure_ascii=False)


def _finite(value: object) -> object:
    if isinstance(value, Mapping):
        return {name: _finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
