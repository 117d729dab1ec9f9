"""Runs a reduction of very short rows as a map, with a slice of each operand for each position in a row.

Such a reduction moves its results about as much as its inputs, and maps have the kernels that transpose between them.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from operator import mul

from opfuse.backends.base.plan import Kernel, Plan
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.family import plan_points
from opfuse.dialects.kernel import ReduceSpec

_MOST_OPERANDS = 12  # of the map
_INCLUDE = '#include "kernels/reduce/unrolled.cuh"\n'


@dataclass(frozen=True)
class UnrolledRows:
    domain: Domain  # of the map
    body: str

    @staticmethod
    def of(kernel: Kernel[ReduceSpec]) -> "UnrolledRows | None":
        """Returns None if the rows are too long, or the region does more than read and write at its points."""
        given = Domain.of(kernel)
        if given.keeps_axes or len(given.pointwise) < len(given.operands) or 0 in given.shape:
            return None
        rows, outer = given.as_rows(kernel.spec.axes)
        length, varies = math.prod(rows.shape[outer:]), [any(view.strides[outer:]) for view in rows.views]
        if length > _MOST_OPERANDS or sum(length if each else 1 for each in varies) > _MOST_OPERANDS:
            return None
        positions = list(product(*map(range, rows.shape[outer:])))

        def slices(view: View, count: int) -> list[View]:
            offsets = (view.offset + sum(map(mul, each, view.strides[outer:])) for each in positions[:count])
            return [replace(view, shape=view.shape[:outer], strides=view.strides[:outer], offset=x) for x in offsets]

        sliced = [slices(view, length if each else 1) for view, each in zip(rows.views, varies, strict=True)]
        inputs, outputs = (
            [x for each in part for x in each] for part in (sliced[: rows.inputs], sliced[rows.inputs :])
        )
        operands, varying = (*inputs, *outputs), sum(each << number for number, each in enumerate(varies))
        types = (instance("Types", *(view.element for view in part)) for part in (inputs, outputs))
        domain = Domain(rows.shape[:outer], operands, len(inputs), tuple(range(len(operands))))
        body = instance("UnrolledRows", "Body", length, varying, *types)
        return UnrolledRows(replace(domain, costly_ops=rows.costly_ops * length), body)

    def add_to(self, plan: Plan, kernel: Kernel[ReduceSpec]) -> None:
        plan_points(plan, f"{kernel.name}_unrolled", _INCLUDE + kernel.source, self.body, self.domain)
