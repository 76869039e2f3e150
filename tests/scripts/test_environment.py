"""The scripts set themselves up, and never replace a Paddle that is there. pip sees local wheels only."""

import runpy
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import packaging
import pytest

from knover.bundle import bundled_files
from knover.common.errors import UserError
from knover.common.extras import import_extra
from tests.support import ROOT, shell, write


def metadata(name, version):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


def write_wheel(folder, name, version, files=None):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, content in (files or {f"{name}.py": ""}).items():
            wheel.writestr(path, content)
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", metadata(name, version))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.mark.parametrize(
    ("requirement", "installed", "is_met"),
    [
        ("some-package==0.1", "2.4.6", False),
        ("some-package==2.13.0", "2.13.0+cpu", True),
        ("some-package>=2.6.2.2", "2.6.2", False),
        ("some-package>=1.9,<2", "1.10", True),
        ("some-package>=1.9,<2", "2.0", False),
        ("some-package!=1.5", "1.5.0", False),
        ("some-package~=1.4  # a comment", "1.6rc1", True),
        ("another-package", "1.0", False),
    ],
)
def test_what_meets_a_requirement(requirement, installed, is_met, tmp_path, monkeypatch):
    write(tmp_path / f"some_package-{installed}.dist-info" / "METADATA", metadata("some-package", installed))
    monkeypatch.syspath_prepend(tmp_path)
    unmet = runpy.run_path(ROOT / "scripts" / "lib" / "environment.py")["unmet"]
    assert (unmet([write(tmp_path / "requirements.txt", f"{requirement}\n")]) == []) == is_met


@pytest.mark.parametrize("extra", ["data", "gguf"])
def test_a_missing_extra_comes_with_the_command_that_installs_it(extra):
    assert import_extra("zipfile", extra, "Reading a.zip") is zipfile
    with pytest.raises(UserError, match=f"^Reading a.abc needs the `{extra}` extra .*no_such_package") as error:
        import_extra("no_such_package.reader", extra, "Reading a.abc")
    command = shlex.split(str(error.value).partition("Install it with: ")[2])
    assert command == [sys.executable, "-m", "pip", "install", "-r", str(ROOT / f"requirements-{extra}.txt")]
    assert Path(command[-1]).relative_to(ROOT) in bundled_files(ROOT)


@pytest.mark.slow
@pytest.mark.parametrize(("present", "installs_paddle"), [("3.3.0", False), ("2.4.2", True)])
def test_a_venv_is_made_beside_an_existing_gpu_paddle(present, installs_paddle, tmp_path):
    checkout = tmp_path / "my knover"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    write(checkout / "requirements.txt", "paddlepaddle>=3.3,<3.4\nsmallhelper>=1\n")
    write(checkout / "requirements-data.txt", "tablereader\n")
    write(checkout / "requirements-gguf.txt", "modelwriter\n")
    write(checkout / "knover" / "scripts" / "train.py", "import smallhelper, tablereader, modelwriter; print('ran')")
    for name in ("smallhelper", "tablereader", "modelwriter"):
        write_wheel(tmp_path, name, "1.0")
    write_wheel(tmp_path, "paddlepaddle", "3.3.1")
    source = Path(packaging.__file__).parent
    modules = {str(path.relative_to(source.parent)): path.read_bytes() for path in source.rglob("*.py")}
    write_wheel(tmp_path, "packaging", packaging.__version__, modules)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "users"], check=True)
    site_packages = next(tmp_path.glob("users/lib/*/site-packages"))
    write(site_packages / f"paddlepaddle_gpu-{present}.dist-info" / "METADATA", metadata("paddlepaddle-gpu", present))

    variables = {
        "KNOVER_PYTHON": "",
        "PATH": f"{tmp_path}/users/bin:/usr/bin:/bin",
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path),
    }
    first, second = (shell(checkout / "scripts" / "single_gpu" / "train.sh", **variables).ok() for _ in range(2))
    assert (first.out, second.out, second.err) == ("ran\n", "ran\n", "")
    assert f"Installing them into {checkout}/.venv" in first.err
    assert any(checkout.glob(".venv/lib/*/site-packages/paddlepaddle.py")) == installs_paddle
    assert len(list(site_packages.iterdir())) == 1
