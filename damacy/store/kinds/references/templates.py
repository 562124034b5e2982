"""Templates, and the references that `gen` makes with them. Nothing is ever evaluated."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from damacy.formats.fields import quote

_FIELD = re.compile(r"\{\{(.*?)\}\}", re.DOTALL)
_MAX_CHARACTERS = 8192  # of a key or a URL


def substituted(text: str, values: Mapping[str, object]) -> str:
    """Raises ValueError for anything but the name of a plain value."""

    def value_of(field: re.Match[str]) -> str:
        value = values.get(field[1].strip())
        if not isinstance(value, str | int) or "{{" in str(value):
            raise ValueError(
                f"{quote(field[0])} is not the name of a plain template. Templates are substituted,"
                " never evaluated, so write the references out"
            )
        return _short(str(value))

    return _short(_FIELD.sub(value_of, _short(text)))


def count_generated(rules: Sequence[Mapping[str, Any]]) -> int:
    return sum(math.prod(map(len, _dimensions(rule).values())) for rule in rules)


def generated(
    rules: Sequence[Mapping[str, Any]], templates: Mapping[str, object]
) -> Iterator[tuple[str, list[object]]]:
    for rule in rules:
        dimensions = _dimensions(rule)
        numbers = ("offset", "length") if "offset" in rule or "length" in rule else ()
        values = dict(templates)
        for position in itertools.product(*dimensions.values()) if all(dimensions.values()) else ():
            values.update(zip(dimensions, position, strict=True))
            key, url, *rest = (substituted(str(rule[n]), values) for n in ("key", "url", *numbers))
            yield key, [url, *map(int, rest)]


def _dimensions(rule: Mapping[str, Any]) -> dict[str, Sequence[object]]:
    return {
        name: each
        if isinstance(each, list)
        else range(each.get("start", 0), each["stop"], each.get("step", 1))
        for name, each in rule["dimensions"].items()
    }


def _short(text: str) -> str:
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"a key, URL or template has more than {_MAX_CHARACTERS} characters")
    return text
