"""Where an op came from. What moves into a kernel keeps the name and the place of the op that it was."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import (
    ArrayAttr,
    CallSiteLoc,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
    UnregisteredOp,
)
from xdsl.ir import Attribute, Operation

from opfuse.support.errors import Location, OpfuseError

_MARK = "op:"  # sets our names apart from those that a front end puts in its locations


class Origin(NamedTuple):
    name: str
    place: Location | None


def file_location(place: Location) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(place.file), IntAttr(place.line), IntAttr(place.column))


def _parts(held: Attribute) -> Sequence[Attribute]:
    return held.locations.data if isinstance(held, FusedLoc) and isinstance(held.locations, ArrayAttr) else ()


def place_of(held: Attribute) -> Location | None:
    if isinstance(held, FileLineColLoc):
        return Location(held.filename.data, held.line.data, held.column.data)
    if isinstance(held, NameLoc | CallSiteLoc):
        return place_of(held.location if isinstance(held, NameLoc) else held.callee)
    return next(filter(None, map(place_of, reversed(_parts(held)))), None)


def location(op: Operation) -> Location | None:
    """Where the op, or else the nearest op around it, was written."""
    around = op.parent_op()
    return place_of(op.location) or (None if around is None else location(around))


def name_of(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


def error_at(op: Operation, message: str) -> OpfuseError:
    return OpfuseError(f"'{name_of(op)}' {message}", location(op))


def _named(held: Attribute) -> Iterator[Origin]:
    if isinstance(held, NameLoc) and held.desc.data.startswith(_MARK):
        yield Origin(held.desc.data.removeprefix(_MARK), place_of(held))
    for part in _parts(held):
        yield from _named(part)


def origins(op: Operation) -> list[Origin]:
    """The ops that this one stands for: itself, unless a rewrite recorded others."""
    return list(_named(op.location)) or [Origin(op.name.partition(".")[2], place_of(op.location))]


def named_location(op: Operation) -> LocationAttr:
    if any(_named(op.location)):
        return op.location
    return NameLoc(StringAttr(_MARK + op.name.partition(".")[2]), op.location)


def fused_location(ops: Sequence[Operation]) -> LocationAttr:
    """The last of the ops gives the place."""
    return FusedLoc(ArrayAttr(map(named_location, dict.fromkeys(ops))), NoneAttr())


def location_of(gathered: Sequence[Origin]) -> LocationAttr:
    """The inverse of `origins`."""
    places = (file_location(each.place) if each.place else UnknownLoc() for each in gathered)
    named = (NameLoc(StringAttr(_MARK + each.name), place) for each, place in zip(gathered, places, strict=True))
    return FusedLoc(ArrayAttr(named), NoneAttr())
