"""The package stays one that a newcomer can see."""

import ast
from collections import defaultdict
from pathlib import Path

import damacy

PACKAGE = Path(damacy.__file__).parent


def test_no_two_classes_share_a_name():
    # In a checkout, agent and plugins are links, which rglob does not follow.
    folders = PACKAGE, PACKAGE / "agent", PACKAGE / "plugins"
    places = defaultdict(list)
    for path in {path for folder in folders for path in folder.rglob("*.py")}:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(f"{path.relative_to(PACKAGE)}:{node.lineno}")
    assert {"Agent", "Posix", "Pipeline"} <= places.keys()
    assert {name: found for name, found in places.items() if len(found) > 1} == {}


def test_the_package_has_at_most_ten_loose_modules():
    modules = sorted(path.name for path in PACKAGE.glob("*.py"))
    assert len(modules) <= 10, modules
