"""The code is arranged as docs/architecture.md says, and the docs' links lead somewhere."""

import ast
import re

from tests.support import ROOT

TABLE = re.findall(
    r"^\| (`\w+`(?:, `\w+`)*) \|.*\| (.*) \|$", (ROOT / "docs" / "architecture.md").read_text(), re.MULTILINE
)
LEVELS = {name: level for level, (names, _) in enumerate(TABLE) for name in re.findall(r"\w+", names)}


def test_the_table_has_every_package_and_module():
    found = {path.relative_to(ROOT).parts[1].removesuffix(".py") for path in (ROOT / "knover").rglob("[a-z]*.py")}
    assert found == set(LEVELS)


def test_imports_point_one_way():
    for path in (ROOT / "knover").rglob("[a-z]*.py"):
        level = LEVELS[path.relative_to(ROOT).parts[1].removesuffix(".py")]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                module = getattr(node, "module", node.names[0].name)
                if imported := re.match(r"knover\.(\w+)", module):
                    assert LEVELS[imported[1]] <= level, f"{path} imports {module}"
                assert not (module.startswith("paddle") and TABLE[level][1] == "no"), f"{path} imports Paddle"


def test_links_and_paths_in_the_docs():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        text = page.read_text()
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / name if name else page
            assert target.exists(), f"{page} links to {name}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings], (
                    f"{page}: {anchor}"
                )
        for path in re.findall(r"(?<![\w/])(?:\./)?((?:package|scripts|data/example)/[\w/]+\.\w+)", text):
            assert "NAME" in path or (ROOT / path).exists(), f"{page} names {path}"
