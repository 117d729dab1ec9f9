"""Writes the region of a kernel.scan as a C++ `Body`: see scan.cuh and sort_rows.cuh."""

from collections.abc import Sequence

from opfuse.backends.base.places import place_comment
from opfuse.backends.cuda.codegen import BodyWriter, flags, struct
from opfuse.dialects import kernel
from opfuse.dialects.values import element


class _ScanWriter(BodyWriter):
    def __init__(self, op: kernel.ScanOp, row_ops: Sequence[kernel.RowOp]) -> None:
        super().__init__(op.body, op.body.arguments, range(len(op.results)), [each.result for each in row_ops])
        self._row_ops = row_ops

    def functions(self) -> list[str]:
        """Returns `term` and `apply`. The latter takes the row's value, even if it reads only the index."""
        x = self._row_ops[0].x
        term = self._function("auto term", (), [*self.statements([x]), f"return {self.names[x]};"])
        head, *rest = self.apply()
        unread = f", {element(x).compute}" * self._row_ops[0].gives_index
        return [*term, head.replace("Point& at", f"Point& at{unread}"), *rest]


def scan_source(op: kernel.ScanOp) -> str:
    first, *_ = row_ops = op.row_ops()
    writer = _ScanWriter(op, row_ops)
    if isinstance(first, kernel.SortedOp):
        work = [f"using Sorted = {element(first.x)};{place_comment(first)}"]
        work += flags(DESCENDING=first.option("descending"))
    else:
        fold = f"using Fold = fold::{first.value_kind.title()};{place_comment(first)}"
        work = [f"using Sum = {element(first.x)};", fold, *flags(EXCLUSIVE=first.option("exclusive"))]
    return struct("Body", op, [*writer.types(), *work, *writer.functions()])
