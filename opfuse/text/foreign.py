"""Tells apart the ops that opfuse does not define: those that an importer translates, and those that no pass knows."""

from xdsl.dialects.builtin import UnregisteredOp
from xdsl.ir import Operation

from opfuse.dialects.locations import error_at, name_of
from opfuse.dialects.sizes import SIZE_ARITHMETIC
from opfuse.dialects.values import is_index
from opfuse.text.upstream import is_upstream

STABLEHLO_DIALECTS = ("stablehlo.", "chlo.", "mhlo.", "sdy.")


def importer_of(op: Operation) -> str | None:
    """Returns the name of the pass that translates the op to opf, or None."""
    if not isinstance(op, UnregisteredOp):
        return "import-linalg" if type(op) in SIZE_ARITHMETIC and not all(map(is_index, op.results)) else None
    if name_of(op).startswith(STABLEHLO_DIALECTS):
        return "import-stablehlo"
    return "import-linalg" if is_upstream(name_of(op)) else None


def is_foreign(op: Operation) -> bool:
    return importer_of(op) is not None


def is_opaque(op: Operation) -> bool:
    """Returns whether the op is of an unknown dialect. Passes assume that it may do anything, and leave it as it is."""
    return isinstance(op, UnregisteredOp) and not is_foreign(op)


def expect_runnable(root: Operation) -> None:
    """Raises an error at the first op of an unknown dialect, since nothing says what it computes."""
    for op in filter(is_opaque, root.walk()):
        raise error_at(op, "is of an unknown dialect, so it cannot be run, checked or lowered")
