"""Plans a map with short rows whose inputs are contiguous down the columns: see interleaving.cuh."""

import math
from dataclasses import dataclass

from opfuse.backends.base.plan import Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.domain import Domain
from opfuse.backends.cuda.kernels.map.tiling import large_accesses
from opfuse.backends.cuda.kernels.map.vectors import MapParams, Vectors

_ROWS = 256  # of a block, which has a thread for each
_COLUMN_STEP = 8  # between variants
_MAX_ROW_BYTES = 128  # of shared memory
_MAX_COLUMNS = 48  # each takes a register, where loads are scalar
_FILLS_TILES = 16
_LEAST_RUN = 16  # elements that lie together in an input


@dataclass(frozen=True)
class Interleaving:
    vectors: Vectors
    transposed: list[View]

    @staticmethod
    def of(domain: Domain) -> "Interleaving | None":
        """Returns None unless the results are dense, and each large input is either like them or transposed."""
        if len(domain.shape) < 2 or len(domain.pointwise) < len(domain.operands) or domain.shape[-2] < _LEAST_RUN:
            return None
        vectors, last = Vectors(domain.max_vector_width(), 0, is_flat=True), len(domain.shape) - 1
        strays = [each for each in large_accesses(domain) if each.inner_first[0] != last and each.steps[last]]
        transposed = [view for view in domain.input_views if any(view == each.view for each in strays)]
        columns = ceil_div(domain.shape[-1], _COLUMN_STEP) * _COLUMN_STEP
        if domain.shape[-1] <= _COLUMN_STEP or domain.shape[-1] % _FILLS_TILES == 0:  # other kernels are as fast
            return None
        fits = columns <= _MAX_COLUMNS and 0 < columns * sum(x.element.size for x in transposed) <= _MAX_ROW_BYTES
        is_dense = vectors.mode(domain, domain.views[-1]) == "CONTIGUOUS"
        are_transposed = all(each.view.strides[-2] == 1 and not each.is_output for each in strays)
        return Interleaving(vectors, transposed) if fits and is_dense and are_transposed else None


def plan_interleaving(plan: Plan, name: str, source: str, body: str, domain: Domain, cut: Interleaving) -> None:
    run = math.gcd(cut.vectors.width, domain.shape[-2])
    while not all(view.transposed().has_aligned_rows(view.element.bytes_for(run)) for view in cut.transposed):
        run //= 2
    layout = (len(domain.shape), domain.index_type, cut.vectors.source(domain, transposed=cut.transposed))
    columns = ceil_div(domain.shape[-1], _COLUMN_STEP) * _COLUMN_STEP
    plan.launch(
        f"{name}_interleaving",
        "kernels/map/interleaving.cuh",
        source,
        instance("InterleavingMap", domain.body(body), *layout, columns, run),
        blocks=ceil_div(math.prod(domain.shape[:-1]), _ROWS),
        threads=_ROWS,
        params=MapParams.of(domain, cut.vectors),
        specialise=domain.is_worth_specialising,
    )
