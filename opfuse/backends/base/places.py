"""The comments in device code that say which line of the program a statement came from."""

import re

from xdsl.ir import Operation

from opfuse.dialects.locations import location

_PLACE_COMMENT = re.compile(r" *// at .*")


def place_comment(op: Operation) -> str:
    """Returns a trailing comment with the op's place. A file name is the user's text, so it is made harmless."""
    place = location(op)
    return f"  // at {re.sub(r'[^A-Za-z0-9_./<>:+ -]', '_', str(place))}" if place else ""


def without_places(source: str) -> str:
    """Returns the source without those comments, so that equal kernels on different lines compile once."""
    return _PLACE_COMMENT.sub("", source)
