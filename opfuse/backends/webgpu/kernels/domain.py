"""Writes the WGSL through which a kernel reads a region's inputs at a point, and writes its results there."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from opfuse.backends.base.backend import DeviceLimitError
from opfuse.backends.base.iteration_space import IterationSpace
from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.webgpu.codegen import function
from opfuse.backends.webgpu.dispatch import dispatch
from opfuse.backends.webgpu.index_widths import index_type, index_words
from opfuse.backends.webgpu.operands import Operand, bits_type
from opfuse.dialects.kernel import DomainSpec
from opfuse.support.elements import I1


@dataclass(frozen=True)
class Domain(IterationSpace):
    """An iteration space that threads cover in vectors, which lie along its last axis.

    A coordinate that the region reads is one more pointwise operand, after the outputs: a view of no buffer, whose
    address at a point is that coordinate. So it stays right however the axes are permuted, reversed and merged.
    """

    coordinates: tuple[str, ...] = ()  # the names of those operands

    @classmethod
    def of(cls, kernel: Kernel[DomainSpec]) -> Self:
        domain = super().of(kernel)
        return domain.with_axis_coordinates() if kernel.spec.coordinates or not domain.views else domain

    def with_coordinate(self, name: str, strides: Sequence[int]) -> Self:
        operands, pointwise = (*self.operands, View(-1, I1, self.shape, tuple(strides))), len(self.operands)
        names = (*self.coordinates, name)
        return replace(
            self, operands=operands, pointwise=(*self.pointwise, pointwise), keeps_axes=False, coordinates=names
        )

    def with_axis_coordinates(self) -> Self:
        domain, axes = self, range(len(self.shape))
        for axis in axes or [0]:
            domain = domain.with_coordinate(f"at{axis}", [int(axis == other) for other in axes])
        return domain

    @property
    def outputs(self) -> range:
        return range(self.inputs, len(self.operands) - len(self.coordinates))

    def _name(self, number: int) -> str:
        if number >= self.outputs.stop:
            return self.coordinates[number - self.outputs.stop]
        return f"x{number}" if number < self.inputs else f"y{number - self.inputs}"

    def _view(self, number: int) -> View:
        view = self.operands[number]
        assert isinstance(view, View)
        return view

    def max_vector_width(self) -> int:
        """Returns 4, which fill a word with the smallest elements, or 8 if that many of each fit in one access."""
        return 8 if all(view.element.size <= 2 for view in self.views) else 4

    def stores_vectors(self, width: int) -> bool:
        written = (self._view(number) for number in self.outputs if number in self.pointwise)
        return all(Operand(view, width, True).is_vectorised for view in written)

    def extents(self, width: int) -> list[int]:
        """Returns the shape, with the last axis counted in vectors."""
        return [*self.shape[:-1], ceil_div(self.shape[-1], width)]

    def _locate(self, indices: Sequence[Sequence[int]]) -> str:
        lines = ["var at: Coordinates;"]
        for number, axes in enumerate(indices):
            lines.append(f"var left{number} = index{number};")
            for axis in reversed(axes[1:]):
                lines.append(f"at[{axis}] = left{number} % p.extent{axis}; left{number} /= p.extent{axis};")
            lines.append(f"at[{axes[0]}] = left{number};")
        parameters = ", ".join(f"index{number}: u32" for number in range(len(indices)))
        return function(f"locate({parameters}) -> Coordinates", [*lines, "at[AXES - 1u] *= WIDTH;", "return at;"])

    def _address(self, name: str) -> str:
        return f"{name}_at({', '.join(f'at[{axis}]' for axis in range(len(self.shape)))})"

    def _structs(self) -> Iterator[str]:
        for title, is_output in (("Inputs", False), ("Outputs", True)):
            numbers = (number for number in self.pointwise if (number in self.outputs) == is_output)
            fields = [f"{self._name(number)}: {bits_type(self._view(number).element.size)}" for number in numbers]
            yield f"struct {title} {{ {', '.join(fields or ['unused: u32'])} }}"

    def _read(self, width: int) -> str:
        lines, fields = [], []
        for name in (self._name(number) for number in self.pointwise if number not in self.outputs):
            if name in self.coordinates:
                terms = "".join(f" + at[{axis}] * p.{name}_stride{axis}" for axis in range(len(self.shape)))
                lines.append(f"let {name} = p.{name}_offset{terms};")
                fields.append(f"{name} + {{0}}u * p.{name}_stride{len(self.shape) - 1}")
            else:
                lines.append(f"let {name} = {name}_get_vector({self._address(name)});")
                fields.append(f"{name}[{{0}}]")
        points = [f"  Inputs({', '.join(fields).format(lane)})," for lane in range(width)]
        return function(
            "read_inputs(at: Coordinates) -> array<Inputs, WIDTH>", [*lines, "return array(", *points, ");"]
        )

    def _write(self, title: str, widths: Mapping[int, int]) -> str:
        lines = []
        for name, width in ((self._name(number), width) for number, width in widths.items()):
            bits = ", ".join(f"y[{lane}].{name}" for lane in range(width))
            lines.append(f"{name}_set_vector({self._address(name)}, array({bits}), points);")
        return function(f"{title}(at: Coordinates, y: array<Outputs, WIDTH>, points: u32)", lines)

    def dispatch(
        self,
        plan: Plan,
        name: str,
        file: str,
        source: str,
        *,
        width: int,
        indices: Sequence[Sequence[int]],
        per_row: Mapping[int, int] | None = None,
        operands: Mapping[str, Operand] | None = None,
        scalars: Mapping[str, int | float],
        constants: Mapping[str, object],
        **rest: Any,
    ) -> None:
        """Adds a dispatch of a kernel that may call these, besides the region's own functions:

        - `locate`, which turns flat indices into a vector's coordinates. `indices` has the axes that each spans.
        - `points_at`, which counts a vector's points, since a row's last one may be cut short.
        - `read_inputs` and `write_outputs`, which move a vector.
        - `write_rows`, which writes the outputs in `per_row` instead, at the widths there.
        """
        if math.prod(self.shape) > 2**31:
            raise DeviceLimitError(f"this has {math.prod(self.shape):,} points, and WebGPU kernels take 2^31 at most")
        per_row, bound = per_row or {}, dict(operands or {})
        numbers = {f"extent{axis}": size for axis, size in enumerate(self.extents(width))}
        for number, operand in enumerate(self.operands):
            own = self._name(number)
            if isinstance(operand, int):
                numbers |= index_words({own: operand})
            elif own in self.coordinates:
                numbers[f"{own}_offset"] = operand.offset
                numbers |= {f"{own}_stride{axis}": stride for axis, stride in enumerate(operand.strides)}
            else:
                own_width = per_row.get(number, width) if number in self.pointwise else 1
                bound[own] = Operand(operand, own_width, number in self.outputs)
        per_point = {number: width for number in self.outputs if number in self.pointwise and number not in per_row}
        points = "min(WIDTH, p.length - at[AXES - 1u])" if self.shape[-1] % width else "WIDTH"
        declared = [
            "alias Coordinates = array<u32, AXES>;",
            *self._structs(),
            self._locate(indices),
            function("points_at(at: Coordinates) -> u32", [f"return {points};"]),
            self._read(width),
            self._write("write_outputs", per_point),
            self._write("write_rows", per_row),
        ]
        index = index_type(source, [*self.shape, *(each for each in self.operands if isinstance(each, int))])
        dispatch(
            plan,
            name,
            file,
            "\n".join([source, *declared]),
            operands=bound,
            scalars={"length": self.shape[-1], **numbers, **scalars},
            constants={"AXES": len(self.shape), "WIDTH": width, **constants, **index},
            **rest,
        )
