"""The scripts set themselves up, and never replace a Paddle that is there. pip sees local wheels only."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT, shell, write


def metadata(name, version):
    return f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"


@pytest.mark.parametrize(("present", "installs_paddle"), [("3.3.0", False), ("2.4.2", True)])
def test_a_venv_is_made_beside_an_existing_gpu_paddle(present, installs_paddle, tmp_path):
    checkout = tmp_path / "my knover"
    shutil.copytree(ROOT / "scripts", checkout / "scripts")
    write(checkout / "requirements.txt", "paddlepaddle>=3.3,<3.4\nsmallhelper>=1\n")
    write(checkout / "knover" / "scripts" / "train.py", "import smallhelper; print('ran')")
    for name, version in (("smallhelper", "1.0"), ("paddlepaddle", "3.3.1")):
        with zipfile.ZipFile(tmp_path / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr(f"{name}-{version}.dist-info/METADATA", metadata(name, version))
            wheel.writestr(
                f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
            )
            wheel.writestr(f"{name}-{version}.dist-info/RECORD", "")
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
