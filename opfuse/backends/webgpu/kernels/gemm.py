"""Writes the epilogues of kernel.gemm, and plans its dispatches: one for each part, or two if it needs partial sums."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from xdsl.ir import SSAValue

from opfuse.backends.base.backend import DeviceLimitError
from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div, power_of_two
from opfuse.backends.base.views import View, contiguous_strides, merge_axes
from opfuse.backends.webgpu.codegen import BodyWriter, function, held_as, type_of, wrapped
from opfuse.backends.webgpu.kernels.domain import Domain
from opfuse.backends.webgpu.kernels.gemm_factors import Decoded, factor_source
from opfuse.backends.webgpu.kernels.gemm_grouped import Slabs, plan_slabs
from opfuse.backends.webgpu.kernels.tiling import FULL_GRID, THREADS, Tiling, most_points
from opfuse.backends.webgpu.operands import Operand, bits_type
from opfuse.dialects.kernel import GemmOp, GemmSpec, Part, PartSpec
from opfuse.dialects.values import element
from opfuse.support.elements import F32, Element

_PART_SEPARATOR = "\n// The next part.\n"
_THIN_ROWS, _THIN_COLUMNS = 24, 8
_MIN_SPLIT_K, _MAX_SPLIT_K = 256, 1 << 16  # a longer sum loses accuracy, and a workgroup takes too long
_THIN_GROUPS = 2 * FULL_GRID
_LINE_BYTES = 128


def _products_struct(product: str, partner: str, head_sum: str) -> str:
    fields = f"first: {product}, second: {product}, partner: {partner}, sums: HeadSums"
    return f"alias HeadSums = vec2<{head_sum}>;\nstruct Products {{ {fields} }}"


def _part_source(op: GemmOp, part: Part) -> str:
    of, partner = op.accumulator, part.partner
    fields = zip(part.products, ("first", "second"), strict=False)
    given: dict[SSAValue, str] = {product: wrapped(f"products.{name}", of) for product, name in fields}
    given |= {partner.result: "products.partner"} if partner else {}
    given |= {fold.result: f"products.sums[{number}]" for number, fold in enumerate(part.folds)}
    writer, spelled = BodyWriter(op.epilogue, part.inputs, part.results, given), type_of(of)
    paired = type_of(element(partner.x)) if partner else spelled
    parts = [_products_struct(spelled, paired, type_of(op.sum_element))]
    if part.folds:
        summands = ", ".join(writer.value(fold.x) for fold in (part.folds[0], part.folds[-1]))
        lines = writer.lines([fold.x for fold in part.folds], [f"return HeadSums({summands});"])
        parts.append(function("summands(x: Inputs, products: Products) -> HeadSums", lines))
    if partner:
        parts.append(function(f"term(x: Inputs, products: Products) -> {paired}", writer.returning(partner.x)))
    return "\n".join([*parts, function("body(x: Inputs, products: Products) -> Outputs", writer.outputs(), op)])


def gemm_source(op: GemmOp) -> str:
    """Returns the code of each part, and then that of each factor's region."""
    factors = (factor_source(number, region) for number, region in enumerate(op.factor_regions()) if region)
    return _PART_SEPARATOR.join([*(_part_source(op, part) for part in op.parts()), *factors])


@dataclass(frozen=True)
class _Product:
    """The operands of one part. Each has its own merged batch axes, and then its rows and k."""

    a: View
    b: Sequence[View]
    sum: Element
    decoded: Sequence[Decoded | None]  # for A and each B; the view of a decoded one only numbers its lines
    slabs: Slabs | None = None  # of a grouped product, which are its batches

    def is_k_major(self, number: int) -> bool:
        view, decoded = (self.a, *self.b)[number], self.decoded[number]
        return decoded.is_k_major if decoded else abs(view.strides[-2]) != 1 or view.strides[-1] == 1

    @property
    def stored_bytes(self) -> list[int]:
        pairs = zip((self.a, *self.b), self.decoded, strict=True)
        return [decoded.stored_bytes if decoded else view.distinct_bytes for view, decoded in pairs]

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """The batches, m, n and k."""
        rows = (self.slabs.count, self.slabs.height) if self.slabs else (math.prod(self.a.shape[:-2]), self.a.shape[-2])
        return *rows, self.b[0].shape[-2], self.a.shape[-1]


@dataclass(frozen=True)
class _Schedule:
    """One of the kernels gemm_tiles and gemm_thin, and its grid."""

    name: str
    groups: int
    splits: int
    depth: int  # of the blocks that it reads
    scalars: dict[str, int]
    constants: Mapping[str, object]
    shared_bytes: int


def _product_of(factors: Sequence[View], decoded: Sequence[Decoded | None], of: Element) -> _Product:
    a, *weights = (own.numbered() if own else view for view, own in zip(factors, decoded, strict=True))
    a = a if len(a.shape) > 1 else a.with_axis(0)
    weights = [view.transposed() if len(view.shape) > 1 else view.with_axis(0) for view in weights]
    batch = np.broadcast_shapes(a.shape[:-2], weights[0].shape[:-2])
    a, *weights = (merge_axes([x.broadcast((*batch, *x.shape[-2:]))], 0, len(batch))[0] for x in (a, *weights))
    tall = a.reshaped([1, math.prod(a.shape[:-1]), a.shape[-1]])
    if tall is not None and not any(any(view.strides[:-2]) for view in weights):  # taller matrices fill tiles better
        a, weights = tall, [view.sliced(0, slice(1)) for view in weights]
    return _Product(a, weights, held_as(of), decoded)


def _has_short_matrices_with_gaps(a: View, weights: Sequence[View]) -> bool:
    """Whether a copy of A would make one tall matrix of a batch that otherwise leaves most of each tile empty."""
    has_gaps = len(a.shape) > 2 and a.reshaped([math.prod(a.shape[:-1]), a.shape[-1]]) is None
    return has_gaps and a.shape[-2] < 48 and all(len(b.shape) == 2 and b.shape[1] >= 32 for b in weights)


def _splits(groups: int, wanted: int, k: int) -> int:
    return max(min(wanted // groups, k // _MIN_SPLIT_K), ceil_div(k, _MAX_SPLIT_K), 1)


def _in_tiles(product: _Product, source: str) -> _Schedule:
    (batches, m, n, k), is_dual, size = product.sizes, len(product.b) == 2, product.sum.size
    is_large = batches * ceil_div(m, 128) * ceil_div(n * len(product.b), 128) >= FULL_GRID // 2
    is_large = is_large and size == 4 and most_points(source) >= 16
    a_panels, b_panels = 1 + (is_large and m > 64), 1 + (is_dual or (is_large and n > 64))
    slices = 16 // size
    m_tiles, n_tiles = ceil_div(m, 64 * a_panels), ceil_div(n, 64 if is_dual else 64 * b_panels)
    tiles = batches * m_tiles * n_tiles
    split_k = ceil_div(max(k, 1), 32 * (1 if product.slabs else _splits(tiles, FULL_GRID, k))) * 32
    splits = max(ceil_div(k, split_k), 1)
    constants = {"A_PANELS": a_panels, "B_PANELS": b_panels, "SLICES": slices}
    scalars = {"m_tiles": m_tiles, "n_tiles": n_tiles, "split_k": split_k}
    return _Schedule(
        "tiles", tiles * splits, splits, 4, scalars, constants, (a_panels + b_panels) * 256 * slices * size
    )


def _thin(product: _Product) -> _Schedule:
    (batches, m, n, k), across = product.sizes, not product.is_k_major(1)
    rows, depth = min(power_of_two(m), 4), 8 if product.a.element.size <= 2 and k >= 8 else 4
    m_tiles, n_tiles, steps = ceil_div(m, rows), ceil_div(n, 4), ceil_div(k, depth)
    blocks = batches * m_tiles * n_tiles
    if across:
        lanes = THREADS // min(_LINE_BYTES // product.a.element.bytes_for(4), power_of_two(n_tiles))
    else:  # enough to fill the GPU, and to read whole cache lines
        lanes = min(max(power_of_two(ceil_div(2 * THREADS * _THIN_GROUPS, blocks)), 16), THREADS)
    tiling = Tiling(blocks, steps, min(lanes, power_of_two(steps)), 2 if across and rows == 1 else 1, across)
    splits = _splits(tiling.groups, _THIN_GROUPS, k // (1 if across else 16))
    tiling = tiling if product.slabs else tiling.split(max(splits, ceil_div(k, _MAX_SPLIT_K)) * tiling.groups)
    scalars = {**tiling.scalars(), "m_tiles": m_tiles, "n_tiles": n_tiles}
    constants = {"ROWS": rows, "PRODUCTS": len(product.b), **tiling.constants(), **tiling.tree_constants()}
    return _Schedule(
        "thin", tiling.groups, tiling.chunks, depth, scalars, constants, tiling.tree_bytes(4 * product.sum.size)
    )


def _multiply(
    plan: Plan, name: str, source: str, product: _Product, schedule: _Schedule, domain: Domain, columns: int
) -> None:
    """Adds the product's dispatch. The last `columns` axes of the epilogue's domain span n."""
    domain, outer = domain.as_rows(range(len(domain.shape) - columns, len(domain.shape)))
    views, scalars = (product.a, *product.b), dict(zip(("batches", "m", "n", "k"), product.sizes, strict=True))
    of = F32 if any(product.decoded) or len({view.element for view in views}) > 1 else product.a.element
    operands, layouts, functions, bits = dict[str, Operand](), {}, [], bits_type(of.size)
    for number, (own, view, decoded) in enumerate(zip(("a", "b0", "b1"), views, product.decoded, strict=False)):
        layouts[f"{own}_is_k_major"], batch_axes = product.is_k_major(number), len(view.shape) - 2
        if decoded:
            operands |= decoded.operands()
            scalars |= decoded.scalars(own, view)
            functions += decoded.functions(own, view)
            continue
        view, width = (view, schedule.depth) if product.is_k_major(number) else (view.transposed(), 4)
        operands[own] = Operand(view, width, flattened=batch_axes)
        converted = "bits" if view.element is of else f"encode_f32(decode_{view.element}(bits))"
        functions.append(function(f"{own}_as_operand(bits: {bits}) -> {bits}", [f"return {converted};"]))
        functions.append(function(f"{own}_row_stride() -> u32", [f"return p.{own}.stride{batch_axes};"]))
    types = {"SUM": product.sum, "OPERAND": of, "BITS": bits}
    files = f"gemm.wgsl gemm_{schedule.name}.wgsl"
    if slabs := product.slabs:
        files, layouts["GATHERS"] = f"{files} gemm_grouped.wgsl", "picks" in slabs.operands
        operands, scalars["group_count"], source = operands | slabs.operands, slabs.groups, f"{source}\n{slabs.source}"
    domain.dispatch(
        plan,
        f"{name}_{schedule.name}",
        files,
        "\n".join([source, *functions]),
        width=4,
        indices=(range(outer), range(outer, len(domain.shape))),
        groups=schedule.groups,
        threads=THREADS,
        operands=operands,
        scalars=scalars | schedule.scalars,
        constants={**schedule.constants, "DEPTH": schedule.depth, "DUAL": len(product.b) == 2, **layouts, **types},
        shared_bytes=schedule.shared_bytes,
    )


def _partial_sums(plan: Plan, name: str, product: _Product, schedule: _Schedule) -> View:
    """Adds a product with no epilogue, and returns its sums as [product, split, point]."""
    (batches, m, n, _), count = product.sizes, len(product.b)
    sums = plan.allocate([count, schedule.splits, batches * m * n], product.sum)
    shape = (schedule.splits * batches * m, n)
    outputs = tuple(plan.reshape(sums.sliced(0, slice(number, number + 1)), shape) for number in range(count))
    stored = ", ".join(f"encode_SUM(products.{field})" for field in ("first", "second")[:count])
    source = "\n".join(
        [
            _products_struct("SUM", "SUM", "f32"),
            function("body(x: Inputs, products: Products) -> Outputs", [f"return Outputs({stored});"]),
        ]
    )
    _multiply(plan, name, source, product, schedule, Domain(shape, outputs, 0, tuple(range(count))), 1)
    return sums


def _plan_epilogue(
    plan: Plan, name: str, source: str, domain: Domain, sums: View, part: PartSpec, row_stride: int = 0
) -> None:
    """Adds the dispatch that finishes a part. Its sums' rows are `row_stride` apart, if other parts lie between."""
    strides, rows = contiguous_strides(domain.shape), len(domain.shape) - 1 - bool(part.head)
    if row_stride:
        strides = (*(each * row_stride for each in contiguous_strides(domain.shape[:rows])), *strides[rows:])
    domain = domain.with_coordinate("point", strides)
    domain = domain.merged(0, len(domain.shape) - bool(part.partner or part.folds))
    width = 4 if part.partner % 4 == 0 and part.head % 4 == 0 and domain.stores_vectors(4) else 1
    vectors, lanes = math.prod(domain.extents(width)), part.head // width if part.folds else 1
    if lanes > THREADS:
        raise DeviceLimitError(f"WebGPU kernels sum over heads of {THREADS} at most, and these have {part.head}")
    heads = {"FOLDS": part.folds, "FOLDED": part.folds > 0, "LANES": lanes, "HEAD": part.head}
    domain.dispatch(
        plan,
        f"{name}_epilogue",
        "gemm_epilogue.wgsl",
        source,
        width=width,
        indices=[range(len(domain.shape))],
        groups=ceil_div(vectors, THREADS // lanes * lanes),
        threads=THREADS,
        operands={"partials": Operand(sums)},
        scalars={"vectors": vectors},
        constants={
            "DUAL": sums.shape[0] == 2,
            "PAIRED": part.partner > 0,
            "PARTNER": part.partner,
            "SUM": sums.element,
            **heads,
        },
        shared_bytes=THREADS * sums.element.bytes_for(2) if part.folds else 0,
    )


def _epilogue_domain(kernel: Kernel[GemmSpec], part: PartSpec) -> tuple[Domain, int]:
    """Returns the points of the part's result, and how many of their axes span the columns."""
    given = {number: x for number, x in enumerate([*kernel.inputs, *kernel.outputs]) if isinstance(x, View)}
    a, b = given[0].shape, given[part.b[0]].shape
    columns = () if len(b) == 1 else (b[-1] // part.head, part.head) if part.head else b[-1:]
    shape = (*np.broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *columns)
    scattered = [len(part.inputs) + own for own in part.scattered]
    views = [given[position] for position in (*part.inputs, *part.outputs)]
    operands = tuple(view if number in scattered else view.broadcast(shape) for number, view in enumerate(views))
    domain = Domain(shape, operands, len(part.inputs), tuple(x for x in range(len(views)) if x not in scattered))
    return domain.with_axis_coordinates() if scattered else domain, len(columns)


def _plan_grouped(plan: Plan, kernel: Kernel[GemmSpec], source: str, decoded: Mapping[int, Decoded]) -> None:
    positions, slabs = (0, *kernel.spec.parts[0].b), plan_slabs(plan, kernel)
    a, *weights = (decoded[x].numbered() if x in decoded else kernel.tensors()[x] for x in positions)
    a = a if 0 in decoded or a.strides[1] == 1 or not a.count else plan.contiguous_copy(a)
    a = replace(a, strides=(a.strides[0], a.strides[1] or int(0 not in decoded))).with_axis(0)
    own = [decoded.get(x) for x in positions]
    product = _Product(a, [view.transposed() for view in weights], held_as(kernel.spec.accumulator), own, slabs)
    schedule = _thin(product) if slabs.height <= _THIN_ROWS else _in_tiles(product, source)
    plan.steps[-1].flops = 2 * kernel.outputs[0].count * a.shape[-1] * len(weights)
    _multiply(plan, kernel.name, source, product, schedule, slabs.domain, 1)


def _schedule(product: _Product, source: str) -> _Schedule:
    _, m, n, _ = product.sizes
    return _thin(product) if m <= _THIN_ROWS or n <= _THIN_COLUMNS else _in_tiles(product, source)


def _plan_slices_together(plan: Plan, kernel: Kernel[GemmSpec], sources: Sequence[str]) -> bool:
    """Multiplies by a fused QKV weight in one dispatch, if its parts would store their sums anyway. Says if it did."""
    parts, (a, *_) = kernel.spec.parts, kernel.tensors()
    weights = [kernel.tensors()[part.b[0]] for part in parts]
    if len(parts) < 2 or len(a.shape) < 2 or any(len(b.shape) != 2 or not b.count for b in weights) or not a.count:
        return False
    first = min(weights, key=lambda b: b.offset)
    whole = replace(first, shape=(first.shape[0], sum(b.shape[1] for b in weights)))
    starts = [(b.offset - first.offset) // max(first.strides[1], 1) for b in weights]
    columns = [slice(start, start + b.shape[1]) for start, b in zip(starts, weights, strict=True)]
    is_tiled = all(left.stop == right.start for left, right in pairwise(sorted(columns, key=lambda each: each.start)))
    if not is_tiled or [whole.sliced(1, each) for each in columns] != weights:
        return False
    product = _product_of([a, whole], [None, None], kernel.spec.accumulator)
    schedule = _schedule(product, min(sources, key=len))
    if schedule.splits == 1 and sum(not (part.partner or part.folds) for part in parts) > 1:
        return False
    sums, step = _partial_sums(plan, kernel.name, product, schedule), plan.steps[-1]
    step.flops, step.bytes = 2 * math.prod(product.sizes), sum(product.stored_bytes)
    for part, source, start in zip(parts, sources, starts, strict=False):
        domain, _ = _epilogue_domain(kernel, part)
        step.bytes += domain.moved_bytes
        _plan_epilogue(plan, kernel.name, source, domain, sums.sliced(2, slice(start, None)), part, whole.shape[1])
    return True


def plan_gemm(plan: Plan, kernel: Kernel[GemmSpec]) -> None:
    tensors, step = kernel.tensors(), plan.steps[-1]
    spec, sources = kernel.spec, kernel.source.split(_PART_SEPARATOR)
    regions = zip(spec.factors, sources[len(spec.parts) :], strict=True)
    decoded = {factor.operand: Decoded.of(kernel, factor, source) for factor, source in regions}
    if spec.grouping:
        _plan_grouped(plan, kernel, sources[0], decoded)
        return
    step.flops, step.bytes = 0, decoded[0].stored_bytes if 0 in decoded else tensors[0].distinct_bytes
    if not decoded and _plan_slices_together(plan, kernel, sources):
        return
    if not decoded and _has_short_matrices_with_gaps(tensors[0], [tensors[x] for part in spec.parts for x in part.b]):
        tensors[0] = plan.contiguous_copy(tensors[0])
    for part, source in zip(spec.parts, sources, strict=False):
        domain, columns = _epilogue_domain(kernel, part)
        if 0 in domain.shape:
            continue
        product = _product_of(
            [tensors[x] for x in (0, *part.b)], [decoded.get(x) for x in (0, *part.b)], spec.accumulator
        )
        step.flops += 2 * math.prod(product.sizes) * len(part.b)
        step.bytes += domain.moved_bytes + sum(product.stored_bytes[1:])
        schedule = _schedule(product, source)
        if schedule.splits == 1 and not (part.partner or part.folds) and part.head % 4 == 0:
            _multiply(plan, kernel.name, source, product, schedule, domain, columns)
        else:
            sums = _partial_sums(plan, kernel.name, product, schedule)
            _plan_epilogue(plan, kernel.name, source, domain, sums, part)


GEMM = Family(GemmSpec, gemm_source, plan_gemm, decodes_factors=True)
