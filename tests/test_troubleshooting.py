"""People search that page for the text of an error, so what it quotes must be what we write."""

import ast
import re
from pathlib import Path

import pytest

import damacy

ROOT = Path(__file__).parent.parent


def texts_in(node):
    """The strings of the code, with "…" where a value goes. Docstrings are no messages."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(each.value if isinstance(each, ast.Constant) else "…" for each in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value.replace("%s", "…")
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from texts_in(child)


@pytest.fixture(scope="module")
def occurs():
    paths = [
        path for name in ("agent", "plugins", "damacy") for path in ROOT.glob(f"{name}/**/*.py")
    ]
    source = "\0".join(text for path in paths for text in texts_in(ast.parse(path.read_text())))
    return lambda quote: re.search("[^\0]*…[^\0]*".join(map(re.escape, quote.split(" … "))), source)


def test_quoted_errors_are_in_the_source(occurs):
    page = (ROOT / "docs/troubleshooting.md").read_text()
    tables = re.findall(r"^\| Text \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)
    rows = [line.split("|") for table in tables for line in table.splitlines()]
    quotes = [quote for row in rows for quote in re.findall("`(.*?)`", row[1])]
    assert len(quotes) > 50
    assert [quote for quote in quotes if not occurs(quote)] == []
    assert not occurs("is too small: … voxels are needed")
    for name in (found[1] for row in rows if (found := re.fullmatch(r" `(\w+)` ", row[2]))):
        assert issubclass(getattr(damacy, name), damacy.DamacyError)
