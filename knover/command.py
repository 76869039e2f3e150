"""The knover command."""

import gc
import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from knover import __version__
from knover.bundle import bundled_files
from knover.common.errors import USER_ERROR_STATUS, UserError, did_you_mean, some_of
from knover.common.garbage import without_garbage_collection
from knover.common.paths import BUNDLED
from knover.common.signals import ending_quietly_on_a_closed_pipe
from knover.common.writing import explaining_write_errors
from knover.config.jobs import all_jobs

_TALKING = {"chat": ("interact", "interact.conf"), "serve": ("run_server", "server.conf")}
_DEFAULT_FLAGS = {"run_server": ["--port=8088"]}  # the port that a conf would get
_USAGE = """usage: knover COMMAND ...

  job CONF [name=value ...]       run a conf or a YAML file, as job.sh does
  chat [MODEL] [name=value ...]   chat with a checkpoint or a hub model; SmolLM2-135M-Instruct by default
  serve [MODEL] [name=value ...]  serve one over HTTP
  init DIR                        write the scripts, confs, example data and docs into a working folder

These take --name value or name=value, and --help:
"""


def main(arguments: Sequence[str] | None = None) -> int:
    return ending_quietly_on_a_closed_pipe(lambda: _main(arguments))


def _main(arguments: Sequence[str] | None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    try:
        if command == "--version":
            print(__version__)
        elif command == "init":
            _init(rest)
        elif command == "job":
            _job(rest)
        elif command in _TALKING:
            job, conf = _TALKING[command]
            return _talk(job, BUNDLED / "package" / "chat" / conf, rest)
        elif command in ("", "-h", "--help"):
            print(_USAGE, *(f"  {name:22}{summary}" for name, summary in _summaries().items()), sep="\n")
            return 0 if command else USER_ERROR_STATUS
        elif command.replace("-", "_") in _summaries():
            return _launch(command.replace("-", "_"), _as_flags(rest))
        else:
            hint = did_you_mean(command, ["init", "job", *_TALKING, *_summaries()]) or " knover --help lists them."
            raise UserError(f"There is no command {command}.{hint}")
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return USER_ERROR_STATUS
    return 0


def _summaries() -> dict[str, str]:
    summaries = {name: job.summary for name, job in all_jobs().items() if job.run}
    return summaries | {"run": "Run the job that run_mode names, which is usually set in the file of yaml_config."}


def _launch(name: str, flags: Sequence[str]) -> int:
    with without_garbage_collection():
        from knover.launch import main as launcher  # `knover job` and `knover init` need not pay for this import

        gc.freeze()  # modules stay, so no collection needs to walk them

    return launcher.main_by_run_mode(flags) if name == "run" else launcher.main(name, flags)


def _job(arguments: Sequence[str]) -> NoReturn:
    os.environ["KNOVER_PYTHON"] = sys.executable
    _become("bash", str(BUNDLED / "scripts" / "local" / "job.sh"), *arguments)


def _talk(job: str, default_conf: Path, arguments: Sequence[str]) -> int:
    first = arguments[0] if arguments else "-"
    if first.endswith((".conf", ".yaml", ".yml")):
        raise UserError(f"{first} is not a model. Name a checkpoint, or run it with knover job.")
    names_a_model = not first.startswith("-") and ("=" not in first or os.path.exists(first))
    flags = [f"--init_params={first}", *_as_flags(arguments[1:])] if names_a_model else _as_flags(arguments)
    if any(flag.startswith(("--init_params", "--init_checkpoint", "--yaml_config", "--help", "-h")) for flag in flags):
        return _launch(job, [*_DEFAULT_FLAGS.get(job, ()), *flags])
    _job([str(default_conf), *(flag.removeprefix("--") for flag in flags)])


def _as_flags(arguments: Sequence[str]) -> list[str]:
    """name=value becomes --name=value, unless it is a flag's value."""
    flags: list[str] = []
    for word in arguments:
        if flags and flags[-1].startswith("--") and "=" not in flags[-1] and not word.startswith("--"):
            flags[-1] += f"={word}"
        else:
            flags.append(f"--{word}" if "=" in word and word.partition("=")[0].isidentifier() else word)
    return flags


def _become(*command: str) -> NoReturn:
    """Replace this process, so that signals and the exit status are the job's own."""
    try:
        os.execvp(command[0], command)
    except OSError as error:
        raise UserError(f"Cannot run {command[0]}: {error.strerror}. Install it.") from None


def _init(arguments: Sequence[str]) -> None:
    if len(arguments) != 1 or arguments[0].startswith("-"):
        raise UserError("Name the folder to write the scripts, confs and example data into: knover init DIR")
    folder, files = Path(arguments[0]), list(bundled_files(BUNDLED))
    with explaining_write_errors(folder):
        present = [name for name in files if (folder / name).exists()]
        if changed := [str(name) for name in present if (folder / name).read_bytes() != (BUNDLED / name).read_bytes()]:
            raise UserError(f"{folder} has its own {some_of(changed, 3)}, which would be lost. Choose another folder.")
        for name in set(files).difference(present):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(BUNDLED / name, folder / name)
            if os.access(BUNDLED / name, os.X_OK):
                (folder / name).chmod(0o755)
        (folder / "scripts" / "lib" / "python").write_text(f"{sys.executable}\n", "utf-8")
    print(f"{folder} is ready. In it, try:\n\n  ./scripts/local/job.sh package/demo/quickstart.conf")
