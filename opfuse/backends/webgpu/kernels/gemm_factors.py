"""Writes the WGSL that decodes a product's factor from its region, so that the wide factor is never stored."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Operation, SSAValue

from opfuse.backends.base.plan import Kernel
from opfuse.backends.base.views import View, contiguous_strides
from opfuse.backends.webgpu.codegen import BodyWriter, function
from opfuse.backends.webgpu.index_widths import index_words
from opfuse.backends.webgpu.operands import Operand
from opfuse.dialects import kernel
from opfuse.dialects.kernel.factor_spec import FactorSpec
from opfuse.dialects.values import splat
from opfuse.support.elements import I32


class _FactorWriter(BodyWriter):
    """Divides coordinates as unsigned numbers, so that a driver can see which elements share a word or a scale."""

    def _is_natural(self, value: SSAValue) -> bool:
        op = value.owner
        if isinstance(op, Operation) and op.name in ("opf.add", "opf.mul", "opf.div", "opf.rem"):
            return self.type_of(value) == "INDEX" and all(map(self._is_natural, op.operands))
        return isinstance(op, kernel.IndexOp) or (self.type_of(value) == "INDEX" and (splat(value) or 0) > 0)

    def expression(self, op: Operation) -> str:
        if op.name in ("opf.div", "opf.rem") and self._is_natural(op.results[0]) and (by := splat(op.operands[1])):
            return f"INDEX(u32({self.names[op.operands[0]]}) {'/' if op.name == 'opf.div' else '%'} {by}u)"
        return super().expression(op)


def factor_source(operand: int, region: kernel.FusedRegion) -> str:
    """Returns `factor1` for operand 1, a function of the coordinates. Its inputs are named f1x0, f1x1 and so on."""
    inputs = [region.arguments[position - region.positions.start] for position in FactorSpec.of(operand, region).inputs]
    lines = _FactorWriter(region, inputs, [0]).returning(region.yielded[0])
    renamed = (re.sub(r"\bx(\d+)_(?=load\(|low\b|high\b)", rf"f{operand}x\1_", line) for line in lines)
    return function(f"factor{operand}(x: Point{operand}) -> f32", renamed, region.op)


def _as_words(view: View) -> View | None:
    """Returns a tensor of bytes with four to each element of its last axis, if its rows are whole, aligned words."""
    if view.element.size != 1 or view.strides[-1:] != (1,):
        return None
    if any(each % 4 for each in (view.offset, view.shape[-1], *view.strides[:-1])):
        return None
    strides = (*(each // 4 for each in view.strides[:-1]), 1)
    return replace(
        view, element=I32, shape=(*view.shape[:-1], view.shape[-1] // 4), strides=strides, offset=view.offset // 4
    )


@dataclass(frozen=True)
class Decoded:
    """A factor that a region computes. Its lines are its rows or columns, numbered on through the batch."""

    spec: FactorSpec
    source: str
    inputs: Sequence[View | int]
    factor: View  # which gives only its shape and type

    @staticmethod
    def of(launch: Kernel[kernel.GemmSpec], spec: FactorSpec, source: str) -> "Decoded":
        factor = launch.inputs[spec.operand]
        assert isinstance(factor, View)
        return Decoded(spec, source, [launch.inputs[position] for position in spec.inputs], factor)

    @property
    def _k_axis(self) -> int:
        return max(len(self.factor.shape) - 1 - bool(self.spec.operand), 0)

    @property
    def _line_axes(self) -> list[int]:
        return [axis for axis in range(len(self.factor.shape)) if axis != self._k_axis]

    @property
    def stored_bytes(self) -> int:
        return sum(each.distinct_bytes for each in self.inputs if isinstance(each, View))

    @property
    def is_k_major(self) -> bool:
        """Whether neighbouring codes, which are the largest input, belong to neighbouring k."""
        nodes, follows_k = self.spec.nodes, list[bool]()
        largest, found = 0, True
        for node in nodes:
            is_k = node.op == "index" and node.number == self._k_axis
            follows_k.append(is_k or any(follows_k[each] for each in node.operands))
            view = self.inputs[nodes[node.operands[0]].number] if node.op == "load" else None
            if isinstance(view, View) and view.distinct_bytes > largest:
                dense = (
                    at
                    for at, size, step in zip(node.operands[1:], view.shape, view.strides, strict=True)
                    if step == 1 < size
                )
                largest, found = view.distinct_bytes, all(follows_k[at] for at in dense)
        return found

    def numbered(self) -> View:
        """Returns a view with no memory, in which an element's address is the number of its line."""
        shape = self.factor.shape
        steps = dict(zip(self._line_axes, contiguous_strides([shape[axis] for axis in self._line_axes]), strict=True))
        return View(-1, self.factor.element, shape, tuple(steps.get(axis, 0) for axis in range(len(shape))))

    def _tensors(self) -> dict[str, View]:
        return {f"f{self.spec.operand}x{number}": x for number, x in enumerate(self.inputs) if isinstance(x, View)}

    def operands(self) -> dict[str, Operand]:
        """Returns what the dispatch binds. Rows of bytes are bound as words, so that four codes share a load."""
        pairs = ((name, view, _as_words(view)) for name, view in self._tensors().items())
        return {name + "w" * bool(words): Operand(words or view) for name, view, words in pairs}

    def _byte_loads(self) -> Iterator[str]:
        for name, view in self._tensors().items():
            if _as_words(view):
                *leading, last = at = [f"c{axis}" for axis in range(len(view.shape))]
                word = f"{name}w_load({', '.join([*leading, f'{last} / 4u'])})"
                head = f"{name}_load({', '.join(f'{each}: u32' for each in at)}) -> u32"
                yield function(head, [f"return ({word} >> ({last} % 4u * 8u)) & 0xffu;"])

    def scalars(self, name: str, lines: View) -> dict[str, int]:
        """Returns the fields of `p` that `functions` reads. `lines` is `numbered` as [batch axes, rows, k]."""
        sizes = {f"f{self.spec.operand}x{number}": x for number, x in enumerate(self.inputs) if isinstance(x, int)}
        found = index_words(sizes) | {f"{name}_size{axis}": self.factor.shape[axis] for axis in self._line_axes}
        for axis, (count, step) in enumerate(zip(lines.shape[:-1], lines.strides, strict=False)):
            found |= {f"{name}_count{axis}": count, f"{name}_step{axis}": step}
        return found

    def functions(self, name: str, lines: View) -> list[str]:
        """Returns the `stored_a`, `stored_b0` or `stored_b1` that takes the place of gemm.wgsl's."""
        point, rows, batch_axes = f"Point{self.spec.operand}", len(lines.shape) - 2, range(len(lines.shape) - 2)
        locate = [f"var line = row * p.{name}_step{rows};", "var left = batch;", f"var x: {point};"]
        for axis in reversed(batch_axes):
            locate.append(f"line += left % p.{name}_count{axis} * p.{name}_step{axis}; left /= p.{name}_count{axis};")
        for axis in reversed(self._line_axes[1:]):
            locate.append(f"x.at{axis} = line % p.{name}_size{axis}; line /= p.{name}_size{axis};")
        locate += [f"x.at{axis} = line;" for axis in self._line_axes[:1]]
        if len(self._line_axes) == 1 and math.prod(lines.shape[:-2]) == 1:  # so that four rows are known to share words
            locate = [f"var x: {point};", f"x.at{self._line_axes[0]} = row;"]
        element = ["var x = line;", f"x.at{self._k_axis} = k;", f"return factor{self.spec.operand}(x);"]
        row = "row" if self.spec.operand == 0 else "row & ~3u"  # a block of B starts at a multiple of 4
        return [
            f"struct {point} {{ {', '.join(f'at{axis}: u32' for axis in range(len(self.factor.shape)))} }}",
            self.source,
            *self._byte_loads(),
            function(f"{name}_line(batch: u32, row: u32) -> {point}", [*locate, "return x;"]),
            function(f"{name}_element(line: {point}, k: u32) -> f32", element),
            function(
                f"stored_{name}(batch: u32, row: u32, k: u32) -> Stored", [f"return decoded_{name}(batch, {row}, k);"]
            ),
        ]
