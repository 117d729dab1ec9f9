"""Finds places in the user's Python code."""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from opfuse.support.errors import Location, OpfuseError


def caller() -> Location | None:
    """Returns the innermost call on the stack that is outside opfuse."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in ("opfuse", "contextlib"):
        frame = frame.f_back
    if frame is None:
        return None
    position = inspect.getframeinfo(frame, context=0).positions
    column = position.col_offset if position and position.lineno == frame.f_lineno else None
    return Location(frame.f_code.co_filename, frame.f_lineno, (column or 0) + 1)


@contextmanager
def at_caller() -> Iterator[None]:
    """Gives an error that has no location the user's line that called opfuse."""
    try:
        yield
    except OpfuseError as error:
        error.location = error.location or caller()
        raise


def raised_at(error: Exception) -> str:
    """Describes an exception just caught from a user's function, with the last line of that file that it passed."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first is the catcher's
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
    return f"{type(error).__name__}{where}: {error}"
