"""What is public must work for ever, so a change to it is made on purpose, in public.txt too."""

import dataclasses
import inspect
import re
from enum import Enum
from pathlib import Path

from pipeline_helpers import run_script

import damacy
import damacy.agent
import damacy.plugins

ROOT = Path(__file__).parents[1]
MODULES = damacy, damacy.agent, damacy.plugins
# Users get these, and never make them.
NOT_CONSTRUCTED = {"Array", "Batch", "FieldBatch", "Group", "Transfer"}
# Shared between layers, and undocumented.
INTERNAL = {
    "Agent.backend",
    "Agent.forget_listings",
    "Agent.server_of",
    "Blob.has_changed",
    "Blob.may_have_changed",
    "Transfer.progress",
    "Region.bytes",
    "Region.of",
    "Transfer.bytes_by_backend",
}


def parameters(function):
    names = [name for name in inspect.signature(function).parameters if name != "self"]
    return f"({', '.join(names)})"


def members(kind):
    """Its fields, and the methods that it adds to its bases."""
    if issubclass(kind, Enum):
        return [f"{each.name}={each.value}" for each in kind] + ["coerce"] * hasattr(kind, "coerce")
    fields = getattr(kind, "__dataclass_fields__", None) or vars(kind).get("__annotations__", ())
    names = dict.fromkeys([*fields, *sorted(vars(kind))])
    return [
        name + (parameters(member) if inspect.isfunction(member := vars(kind).get(name)) else "")
        for name in names
        if not name.startswith("_") and f"{kind.__name__}.{name}" not in INTERNAL
    ]


def public_face():
    """A line for each name, and an indented one for each member."""
    for module in MODULES:
        for name in [*module.__all__, *["open"] * (module is damacy)]:
            found, title = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(found):
                yield title + (parameters(found) if callable(found) else "")
                continue
            is_written_out = "__init__" in vars(found) and not dataclasses.is_dataclass(found)
            is_made = is_written_out and name not in NOT_CONSTRUCTED
            yield title + (parameters(found.__init__) if is_made else "")
            yield from (f"    {member}" for member in members(found))


def test_the_public_face_is_as_pinned():
    assert list(public_face()) == (ROOT / "tests/public.txt").read_text().splitlines()


def test_the_docs_name_all_that_is_public():
    text = " ".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    words = set(re.findall(r"\w+", text))
    families = tuple(re.findall(r"`(\w+_)\*`", text))  # as in `shard_index_*`
    names = {re.match(r"\s*([\w.]+)", line)[1].rpartition(".")[2] for line in public_face()}
    assert not {name for name in names - words if not name.startswith(families)}


def test_import_loads_nothing_slow():
    slow = [
        "botocore",
        "cupy",
        "matplotlib",
        "obstore",
        "requests",
        "rich",
        "torch",
        "xarray",
        "zarr",
    ]
    script = "import sys, damacy; print(*sorted(sys.modules.keys() & sys.argv))"
    finished = run_script(script, *slow)
    assert (finished.returncode, finished.stdout.strip()) == (0, ""), finished.stderr
