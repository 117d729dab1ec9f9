"""Reads the rules that a user gives, without parsing them."""

from collections.abc import Sequence
from pathlib import Path

from opfuse.support.errors import OpfuseError, Source

RuleList = str | Path | Sequence[str | Path]


def read_rules(given: RuleList | Sequence[Source]) -> list[Source]:
    """Returns the text of each entry.

    A Path names a file, and so does a one-line string that ends in .rules. Any other string is the rules' text.
    """
    sources = []
    for each in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(each, str | Path | Source):
            raise OpfuseError(f"expected rules as text or as a Path, got {type(each).__name__}")
        if isinstance(each, Path) or (isinstance(each, str) and each.endswith(".rules") and "\n" not in each):
            each = Source.read(each)
        sources.append(each if isinstance(each, Source) else Source("<rules>", each))
    return sources
