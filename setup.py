import re
import runpy
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent


def read(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8")


class BuildWithBundle(build_py):
    """Puts the scripts, confs, example data and docs inside the package."""

    def run(self) -> None:
        super().run()
        for name in runpy.run_path(str(ROOT / "knover" / "bundle.py"))["bundled_files"](ROOT):
            target = Path(self.build_lib, "knover", "bundled", name)
            self.mkpath(str(target.parent))
            self.copy_file(str(ROOT / name), str(target))


setup(
    name="knover",
    version=re.findall(r'__version__ = "(.+)"', read("knover/__init__.py"))[0],
    description="A job runner for dialogue models on PaddlePaddle",
    long_description=read("README.md"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["knover", "knover.*"]),
    package_data={"knover": ["py.typed", "**/*.html", "serving/page/static/*", "backends/compiled/*.[ch]"]},
    cmdclass={"build_py": BuildWithBundle},
    entry_points={"console_scripts": ["knover = knover.command:main"]},
    python_requires=">=3.10,<3.14",
    install_requires=read("requirements.txt").split(),
    extras_require={name: read(f"requirements-{name}.txt").split() for name in ("data", "gguf", "dev", "oracle")},
)
