"""Errors and diagnostics with source locations."""

from __future__ import annotations

import bisect
import codecs
import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_EXCERPT_WIDTH = 240  # a dense constant can make a line of megabytes


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    message: str
    place: Location | None

    def __str__(self) -> str:
        return f"{self.place}: {self.severity}: {self.message}" if self.place else f"{self.severity}: {self.message}"


class OpfuseError(Exception):
    """Any failure that a user can cause. It prints as `file:line:col: error: ...`, with the line and a caret."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.location = location
        self.excerpt = ""

    def quote(self, source: Source | None) -> OpfuseError:
        """Adds the offending line, if the error points into `source`."""
        if source is not None and not self.excerpt:
            self.excerpt = source.excerpt(self.location)
        return self

    def __str__(self) -> str:
        return f"{Diagnostic('error', self.message, self.location)}{self.excerpt}"


@dataclass(frozen=True)
class Source:
    """The text of a file, and its name in diagnostics."""

    name: str
    text: str
    first_line: int = 1  # more than 1 for a chunk of a larger file

    @staticmethod
    def decode(name: str, data: bytes) -> Source:
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
            return Source(name, re.sub("\r\n?", "\n", text))  # a lone CR would not end a comment
        except UnicodeDecodeError as error:
            place = Location(name, data.count(b"\n", 0, error.start) + 1, 1)
            raise OpfuseError("expected text in UTF-8", place) from None

    @staticmethod
    def read(path: str | Path) -> Source:
        try:
            return Source.decode(str(path), Path(path).read_bytes())
        except OSError as error:
            raise OpfuseError(f"cannot read {path}: {error.strerror}") from None
        except (TypeError, ValueError):
            raise OpfuseError(f"expected a file's path, got {path!r:.80}") from None

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def locate(self, offset: int) -> Location:
        line = bisect.bisect_right(self._line_starts, offset)
        return Location(self.name, self.first_line + line - 1, offset - self._line_starts[line - 1] + 1)

    def excerpt(self, place: Location | None) -> str:
        """Returns the line at `place` with a caret under it, or "" if the place is not in this text."""
        if place is None or place.file != self.name or not 0 <= place.line - self.first_line < len(self._line_starts):
            return ""
        start = self._line_starts[place.line - self.first_line]
        end = self.text.find("\n", start)
        line = self.text[start : end if end >= 0 else None].rstrip()
        first = max(0, place.column - _EXCERPT_WIDTH // 2)
        indent = re.sub(r"[^\t]", " ", line[first : place.column - 1])
        return f"\n{line[first : first + _EXCERPT_WIDTH]}\n{indent}^"


@contextmanager
def quoting(source: Source | None) -> Iterator[None]:
    """Adds the offending line to errors that point into `source`."""
    try:
        yield
    except OpfuseError as error:
        error.quote(source)
        raise


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns a suffix for an error message that suggests the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def counted(number: int, noun: str) -> str:
    """Returns, for example, "1 operand" or "2 operands"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"
