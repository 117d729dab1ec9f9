"""Source locations of ops. A fused op records the name and location of each op that it replaced."""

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

_PREFIX = "op:"  # distinguishes our NameLocs from a front end's


class Origin(NamedTuple):
    name: str
    place: Location | None


def file_location(place: Location) -> FileLineColLoc:
    return FileLineColLoc(StringAttr(place.file), IntAttr(place.line), IntAttr(place.column))


def _parts(loc: Attribute) -> Sequence[Attribute]:
    return loc.locations.data if isinstance(loc, FusedLoc) and isinstance(loc.locations, ArrayAttr) else ()


def place_of(loc: Attribute) -> Location | None:
    if isinstance(loc, FileLineColLoc):
        return Location(loc.filename.data, loc.line.data, loc.column.data)
    if isinstance(loc, NameLoc | CallSiteLoc):
        return place_of(loc.location if isinstance(loc, NameLoc) else loc.callee)
    return next(filter(None, map(place_of, reversed(_parts(loc)))), None)


def location(op: Operation) -> Location | None:
    """Returns the op's source location or, if it has none, that of the nearest enclosing op."""
    parent = op.parent_op()
    return place_of(op.location) or (None if parent is None else location(parent))


def name_of(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


def error_at(op: Operation, message: str) -> OpfuseError:
    return OpfuseError(f"'{name_of(op)}' {message}", location(op))


def _recorded_origins(loc: Attribute) -> Iterator[Origin]:
    if isinstance(loc, NameLoc) and loc.desc.data.startswith(_PREFIX):
        yield Origin(loc.desc.data.removeprefix(_PREFIX), place_of(loc))
    for part in _parts(loc):
        yield from _recorded_origins(part)


def origins(op: Operation) -> list[Origin]:
    """Returns the ops that were fused into this one, or else the op itself."""
    return list(_recorded_origins(op.location)) or [Origin(op.name.partition(".")[2], place_of(op.location))]


def named_location(op: Operation) -> LocationAttr:
    if any(_recorded_origins(op.location)):
        return op.location
    return NameLoc(StringAttr(_PREFIX + op.name.partition(".")[2]), op.location)


def fused_location(ops: Sequence[Operation]) -> LocationAttr:
    """Returns a FusedLoc that records all the ops. Diagnostics point to the last."""
    return FusedLoc(ArrayAttr(map(named_location, dict.fromkeys(ops))), NoneAttr())


def location_of(sources: Sequence[Origin]) -> LocationAttr:
    """Returns a FusedLoc that records these origins: the inverse of `origins`."""
    places = (file_location(each.place) if each.place else UnknownLoc() for each in sources)
    named = (NameLoc(StringAttr(_PREFIX + each.name), place) for each, place in zip(sources, places, strict=True))
    return FusedLoc(ArrayAttr(named), NoneAttr())
