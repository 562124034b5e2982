"""Reads a large JSON object a member at a time, with the standard library's decoder."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

_SPACE = r"[ \t\r\n]*"
_OPEN = re.compile(rf"{_SPACE}\{{(?:{_SPACE}(\}}))?")
_NAME = re.compile(rf'{_SPACE}"((?:[^"\\]++|\\.)*+)"{_SPACE}:{_SPACE}', re.DOTALL)
_AFTER_VALUE = re.compile(rf"{_SPACE}([,}}])")
_NEAR_THE_END = 4096  # characters; a fault before that is not for lack of text
_RUN_CHARACTERS = 1 << 18
_MAX_VALUE_CHARACTERS = 128 << 20


class JsonStream:
    """Raises ValueError or RecursionError for what is not JSON."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        first = next(pieces, b"")
        encoding = json.detect_encoding(first)
        self._pieces = codecs.iterdecode(itertools.chain([first], pieces), encoding)
        self._text, self._position, self._dropped = "", 0, 0
        self._no_run_until = 0
        self._decode = json.JSONDecoder(strict=False).raw_decode

    def names(self) -> Iterator[str]:
        """Of the object that starts here. After each, take its `value`, or its own `names`."""
        self._fill(_NEAR_THE_END)
        is_over = self._match(_OPEN, "an object")[1]
        while not is_over:
            name = self._match(_NAME, "a name")[1]
            yield self._decode(f'"{name}"')[0] if "\\" in name else name
            is_over = self._match(_AFTER_VALUE, "a comma")[1] == "}"

    def items(self) -> Iterator[tuple[str, Any]]:
        """Of the object that starts here."""
        for name in self.names():
            yield name, self.value()
            yield from self.following_items().items()

    def following_items(self) -> dict[str, Any]:
        """After a value, take many more members in one call of the decoder; or else none.

        They are cut after a list. If that was no member's end, the decoder refuses them.
        """
        text, start = self._text, self._position
        if start + self._dropped < self._no_run_until or not text.startswith(",", start):
            return {}
        stop = text.rfind("],", start, start + _RUN_CHARACTERS) + 1
        run = f"{{{text[start + 1 : stop]}}}"
        with contextlib.suppress(json.JSONDecodeError):
            members, end = self._decode(run)
            if members:  # the object's own brace may have come before ours
                self._position = start + end - 1
                return dict(members)
        self._no_run_until = start + self._dropped + _RUN_CHARACTERS
        return {}

    def value(self) -> Any:
        while True:
            try:
                value, self._position = self._decode(self._text, self._position)
                return value
            except json.JSONDecodeError as error:
                is_cut = len(self._text) - error.pos < _NEAR_THE_END or "Unterminated" in error.msg
                where = self._dropped + error.pos
                if not (is_cut and self._fill(2 * (len(self._text) - self._position))):
                    raise ValueError(f"invalid JSON: {error.msg} (character {where})") from None

    def check_end(self) -> None:
        if any(map(str.strip, itertools.chain([self._text[self._position :]], self._pieces))):
            raise ValueError("more follows its object")

    def _match(self, pattern: re.Pattern[str], expected: str) -> re.Match[str]:
        if len(self._text) - self._position < _NEAR_THE_END:  # so that no number is cut in two
            self._fill(_NEAR_THE_END)
        while not (found := pattern.match(self._text, self._position)):
            if not self._fill(2 * (len(self._text) - self._position)):
                where = self._dropped + self._position
                raise ValueError(f"invalid JSON: {expected} is expected (character {where})")
        self._position = found.end()
        return found

    def _fill(self, characters: int) -> bool:
        """Have more than so many ahead. False if there was nothing to add."""
        have, more = len(self._text) - self._position, []
        while have <= min(characters, _MAX_VALUE_CHARACTERS) and (piece := next(self._pieces, "")):
            more.append(piece)
            have += len(piece)
        if more:
            self._text = "".join([self._text[self._position :], *more])
            self._position, self._dropped = 0, self._dropped + self._position
        return bool(more)
