import ast
import re

from tests.support import ROOT

LAYERS = [
    "common",
    "config",
    "data",
    "evaluation",
    "runtime",
    "models",
    "parallel",
    "checkpoint",
    "backends",
    "decoding",
    "tasks",
    "training",
    "jobs",
    "scripts",
    "tools",
]


def test_imports_point_one_way():
    for path in (ROOT / "knover").glob("*/**/*.py"):
        layer = path.relative_to(ROOT).parts[1]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name)
                if imported := re.match(r"knover\.(\w+)", module):
                    assert LAYERS.index(imported[1]) <= LAYERS.index(layer), f"{path} imports {module}"
                assert not (module.startswith("paddle") and layer in LAYERS[:4]), f"{path} imports Paddle"
