"""Finding a model on the Hugging Face hub, or in its cache."""

import logging
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from knover.common.errors import UserError

logger = logging.getLogger(__name__)

_NAME = re.compile(
    r"(?P<repository>(?P<owner>[A-Za-z0-9][\w.-]*)/(?P<name>\w[\w.-]*))(@(?P<revision>[\w./-]+))?", re.ASCII
)
_CHECKPOINT_NAME = re.compile(r"best|latest|params|step_\d+|.*\.(json|safetensors|pdparams|tar|gz)")
_ESSENTIAL = ("config.json", "tokenizer.json", "tokenizer_config.json", "adapter_config.json")
_OPTIONAL = (
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "model.safetensors.index.json",
    "modules.json",  # which marks a sentence encoder
)
_WITHOUT_TOKENIZER_JSON = ("vocab.json", "merges.txt", "added_tokens.json")
# The cache can stand in for the hub once it has all the files of one of these.
_COMPLETE_SETS = (
    ("adapter_config.json", "adapter_model.safetensors"),
    ("config.json", "tokenizer.json", "tokenizer_config.json"),
    ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json"),
)


@dataclass(frozen=True)
class HubModel:
    repository: str
    folder: Path
    """In the cache, and named after the commit."""

    def fetch(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            logger.info(f"Downloading {self.repository}. It is cached for next time.")
            _download(self.repository, self.folder.name, missing)


def looks_like_a_hub_name(value: str) -> bool:
    """`owner/name`, unless it is more likely a mistyped path."""
    match = _NAME.fullmatch(value)
    return bool(match and not os.path.isdir(match["owner"]) and not _CHECKPOINT_NAME.fullmatch(match["name"]))


def find_on_hub(value: str) -> HubModel:
    """Fetch a model's small files. The cache is used without asking the hub, so a run does not change by itself."""
    repository, _, revision = value.partition("@")
    try:
        folder = _cached_folder(repository, revision or None)
    except ValueError:  # not a valid name
        raise UserError(f"{value} does not exist. Check the path.") from None
    if folder:
        if not any(folder.glob("*model.safetensors*")):  # another program may have fetched the tokenizer alone
            with suppress(UserError):  # the weights may not be needed; if they are, fetching them says what is wrong
                _download(repository, folder.name, _OPTIONAL)
        return HubModel(repository, folder)
    # The essential files come last, so that an interrupted download does not leave a cache that looks complete.
    commit = _download(repository, revision or None, _OPTIONAL).name
    folder = _download(repository, revision or commit, _ESSENTIAL)
    if not (folder / "tokenizer.json").is_file():
        _download(repository, folder.name, _WITHOUT_TOKENIZER_JSON)
    return HubModel(repository, folder)


def _cached_folder(repository: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache  # slow to import

    for names in _COMPLETE_SETS:
        paths = [try_to_load_from_cache(repository, name, revision=revision) for name in names]
        if all(isinstance(path, str) for path in paths):
            return Path(str(paths[0])).parent
    return None


def _download(repository: str, revision: str | None, names: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():  # in a log, each update of a bar would stay
        disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=list(names)))
    except errors.RevisionNotFoundError:
        reason = f"the hub has no revision {revision} of it. Check what follows the @."
    except errors.GatedRepoError:
        reason = "on the hub it is gated. Accept its terms there, and set HF_TOKEN."
    except errors.LocalEntryNotFoundError:
        reason = "neither the hub nor its cache gives it. Check the path or the name, and the connection."
    except errors.HfHubHTTPError:
        reason = (
            "the hub does not serve a model of that name. Check the path or the name; a private model needs HF_TOKEN."
        )
    except Exception as error:  # the network and the disk fail in many ways
        reason = f"downloading it from the hub failed ({error}). Try again: what has arrived is kept."
    raise UserError(f"{repository} does not exist as a local folder, and {reason}")
