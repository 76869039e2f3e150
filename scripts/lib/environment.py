"""Checks this Python against requirement files, or installs them into the checkout's .venv.

Usage: environment.py check|install FILE...

`install` runs before anything is installed, so it uses the standard library alone. Comparing versions takes
`packaging`, which is itself a requirement: a Python that lacks it fails the check.
"""

from __future__ import annotations

import fcntl
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / ".venv"
EXTRAS = ("requirements-data.txt", "requirements-gguf.txt")
PIP_INSTALL = ("-m", "pip", "install", "--quiet")
OLDEST_PYTHON, NEWEST_PYTHON = (3, 10), (3, 13)


def read_requirements(files: list[str]) -> list[str]:
    lines = [line.partition("#")[0].strip() for name in files for line in (ROOT / name).read_text().splitlines()]
    return [line for line in lines if line]


def find_provider(line: str, search_path: list[str]) -> metadata.Distribution | None:
    """The installed package that meets a requirement. Paddle's GPU build counts as Paddle."""
    from packaging.requirements import Requirement

    requirement = Requirement(line)
    names = [requirement.name]
    if requirement.name == "paddlepaddle":
        names.append("paddlepaddle-gpu")
    for name in names:
        # Of several copies, Python imports the first.
        package = next(iter(metadata.distributions(name=name, path=search_path)), None)
        if package and requirement.specifier.contains(package.version, prereleases=True):
            return package
    return None


def unmet(files: list[str]) -> list[str]:
    return [line for line in read_requirements(files) if not find_provider(line, sys.path)]


def install(files: list[str]) -> None:
    """Run by the user's Python: make .venv if it is not there, and have its Python fill it."""
    python = str(VENV / "bin" / "python")
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two jobs may start at once
        print(f"Some dependencies are missing. Installing them into {VENV}; this happens once.", flush=True)
        if not (VENV / "bin" / "pip").exists():
            if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
                sys.exit(f"error: knover needs Python 3.10 to 3.13, and {sys.executable} is {sys.version.split()[0]}.")
            subprocess.run([sys.executable, "-m", "venv", str(VENV)], check=True)
        subprocess.run([python, *PIP_INSTALL, "packaging"], check=True)
        users_path = "\n".join(sys.path)
        subprocess.run([python, __file__, "fill", *files, *EXTRAS], input=users_path, text=True, check=True)


def fill(files: list[str], users_path: list[str]) -> int:
    """Run by .venv's Python: install what it lacks, and return pip's exit status."""
    # A Paddle that the user has may be the GPU build, so it is borrowed and never replaced.
    for line in unmet(files):
        if line.startswith("paddlepaddle") and (paddle := find_provider(line, users_path)):
            folder = str(paddle.locate_file(""))
            Path(sysconfig.get_path("purelib"), "borrowed_paddle.pth").write_text(f"{folder}\n")
            sys.path.append(folder)
    missing = unmet(files)
    if not missing:
        return 0
    return subprocess.run([sys.executable, *PIP_INSTALL, *missing]).returncode


def main(command: str, *arguments: str) -> None:
    files = list(arguments)
    if command == "check":
        sys.exit(sys.version_info < OLDEST_PYTHON or bool(unmet(files)))
    if command == "fill":
        sys.exit(fill(files, users_path=sys.stdin.read().splitlines()))
    try:
        install(files)
    except (subprocess.CalledProcessError, OSError) as error:
        sys.exit(
            f"error: the installation failed: {error}\nInstall {' and '.join(files)} yourself, and set KNOVER_PYTHON."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
