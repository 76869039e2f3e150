"""Downloading one split of a data set on the Hugging Face hub."""

import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from knover.common.errors import UserError, counted
from knover.common.writing import replacing
from knover.data.hub_layout import files_by_split
from knover.data.selection import Selection

logger = logging.getLogger(__name__)

HUB_PREFIX = "hf://datasets/"

_ADDRESS = re.compile(
    r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(/(?P<part>.+))?", re.ASCII
)
_FILE_NAME = re.compile(r".*\.(tsv|csv|txt|jsonl?|ndjson|parquet|arrow|xlsx?|gz|zip|li?st)", re.IGNORECASE)


class HubAddress(NamedTuple):
    repository: str
    revision: str = ""
    part: str = ""
    """A subset, a folder, a file or a pattern."""

    def __str__(self) -> str:
        revision = f"@{quote(self.revision, safe='')}" if self.revision else ""
        part = f"/{self.part}" if self.part else ""
        return HUB_PREFIX + self.repository + revision + part


def hub_address(source: str) -> HubAddress | None:
    """For a source that is no local file. A bare `owner/name` counts, unless it is more likely a mistyped path."""
    found = _ADDRESS.fullmatch(source.removeprefix(HUB_PREFIX))
    if source.startswith("hf://"):
        if not found:
            raise UserError(f"{source} is not a data set's address. Write {HUB_PREFIX}OWNER/NAME.")
    elif not found or found["part"] or os.path.isdir(source.partition("/")[0]) or _FILE_NAME.fullmatch(source):
        return None
    return HubAddress(found["repository"], unquote(found["revision"] or ""), found["part"] or "")


def pinned(address: HubAddress) -> HubAddress:
    """The same files, whatever is uploaded later."""
    return address._replace(revision=_listing(address)["commit"])


def download_split(address: HubAddress, selection: Selection) -> tuple[list[Path], Selection]:
    """The split's files in the hub's cache, and what is still to be selected inside them."""
    from huggingface_hub import hf_hub_download  # slow to import

    listing = _listing(address)
    if address.part in listing["files"]:
        names = [address.part]
    else:
        splits = files_by_split(str(address._replace(part="")), listing["files"], listing["subsets"], address.part)
        split = selection.choose_split(list(splits), address)
        names, selection = splits[split], selection._replace(split="")
        logger.info(
            f"{address}: reading the split {split}, {counted(len(names), 'file')}, at {listing['commit'][:12]}."
        )
    with _explaining_errors(address):
        paths = [
            hf_hub_download(address.repository, name, repo_type="dataset", revision=listing["commit"]) for name in names
        ]
    return list(map(Path, paths)), selection


def _listing(address: HubAddress) -> dict[str, Any]:
    """The commit, files and subsets. They are asked for once, so a run works offline and its data does not change."""
    from huggingface_hub import HfApi, cached_assets_path

    with _explaining_errors(address):
        folder = cached_assets_path("knover", "datasets", address.repository)
        saved = folder / f"{quote(address.revision or 'main', safe='')}.json"
        with suppress(OSError, ValueError):
            return dict(json.loads(saved.read_text("utf-8")))
        info = HfApi().dataset_info(address.repository, revision=address.revision or None)
    listing = {
        "commit": info.sha,
        "files": sorted(file.rfilename for file in info.siblings or ()),
        "subsets": (info.card_data.get("configs") if info.card_data else None) or [],
    }
    for path in (saved, folder / f"{info.sha}.json"):
        with replacing(path) as file:
            json.dump(listing, file)
    return listing


@contextmanager
def _explaining_errors(address: HubAddress) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
        return
    except errors.RevisionNotFoundError:
        reason = f"the hub has no revision {address.revision} of it. Check what follows the @."
    except errors.GatedRepoError:
        reason = "on the hub it is gated. Accept its terms there, and set HF_TOKEN."
    except errors.RepositoryNotFoundError:
        reason = "the hub has no data set of that name. Check the path or the name; a private one needs HF_TOKEN."
    except Exception as error:  # the network and the disk fail in many ways
        first_line = str(error).strip().partition("\n")[0]
        reason = f"fetching it from the hub failed ({first_line}). Check the path or the name, and the connection."
    raise UserError(f"{address.repository} does not exist as a local file, and {reason}")
