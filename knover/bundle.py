"""The files that an installed package carries beside its code, and that `knover init` writes out."""

from collections.abc import Iterator
from pathlib import Path

_PATTERNS = (  # not whatever else a user keeps in the checkout
    *("scripts/*/*.sh", "scripts/lib/*.py", "knover/tools/*.sh", "docs/*.md", "docs/images/*"),
    *(f"package/{name}/*" for name in ("chat", "classifier", "dailydialog", "demo", "dialog_en", "dialog_zh", "yaml")),
    *("package/diamante/*", "package/kag/*", "package/paddle_nlp/*"),
    *("data/example/*", "data/example_zh/*"),
    *("requirements-data.txt", "requirements-gguf.txt"),
)


def bundled_files(root: Path) -> Iterator[Path]:
    """Relative to `root`, which is a checkout or a package's copy of these. setup.py runs this too."""
    return (path.relative_to(root) for pattern in _PATTERNS for path in sorted(root.glob(pattern)) if path.is_file())
