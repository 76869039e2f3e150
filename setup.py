import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent


def read(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8")


setup(
    name="knover",
    version=re.findall(r'__version__ = "(.+)"', read("knover/__init__.py"))[0],
    description="A job runner for dialogue models on PaddlePaddle",
    long_description=read("README.md"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["knover", "knover.*"]),
    package_data={"knover": ["py.typed", "**/*.html"]},
    python_requires=">=3.10",
    install_requires=read("requirements.txt").split(),
    extras_require={name: read(f"requirements-{name}.txt").split() for name in ("dev", "oracle")},
)
