"""Parses --storage-options."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from damacy.plugins.objects.options import StorageOptions

_MAX_OPTIONS_BYTES = 1 << 20

StorageOption = Annotated[
    str | None,
    typer.Option(
        "--storage-options",
        metavar="JSON|FILE",
        help="As Config's storage_options. Put secrets in a file: a command line shows in ps.",
        show_default=False,
    ),
]


def parse_storage_options(given: str | None) -> Mapping[str, Any]:
    """Messages never quote `given`, which may hold a secret."""
    if given is None:
        return {}
    try:
        inline = given.lstrip().startswith("{")
        return StorageOptions(_parsed(given) if inline else read_json(given, _MAX_OPTIONS_BYTES))
    except OSError as error:
        problem = f"it is no JSON object, and as a file: {error.strerror}"
    except json.JSONDecodeError as error:
        problem = f"it is not JSON ({error})"
    except ValueError as error:
        problem = str(error)
    raise typer.BadParameter(problem, param_hint="--storage-options")


def read_json(path: str, max_bytes: int) -> Any:
    """In any of the encodings that editors and shells save it in."""
    with open(os.path.expanduser(path), "rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"it has more than {max_bytes} bytes")
    return _parsed(content)


def _parsed(content: str | bytes) -> Any:
    try:
        return json.loads(content)
    except (UnicodeDecodeError, RecursionError):
        raise ValueError("it is not JSON") from None
