"""Shortens the work that an attention does for each score."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from opfuse.dialects import kernel
from opfuse.dialects.kernel.attention import BATCH, HEAD, KEY, QUERY
from opfuse.dialects.sizes import Shape, maximum
from opfuse.dialects.values import static_shape, tensor_type
from opfuse.passes.attention import expressions
from opfuse.passes.attention.expressions import SCORE, ZERO, Expr, affine, index, substituted
from opfuse.passes.attention.inlining import is_costly
from opfuse.passes.attention.scoring import Scoring, broadcast_point, emit, point_of, read_at
from opfuse.passes.common.region_builder import RegionBuilder
from opfuse.rules.rewrite import Rewrite
from opfuse.rules.vocabulary import builder, predicate

_SCALES = (1e-20, 1e20)  # the kernels multiply `scale` by other constants, which must not leave f32's range
_MAX_GATHER_OPS = 4  # beside the load; a gather by distance with more of them is made a plain one


def _only_reader(root: Expr, x: Expr) -> Expr | None:
    readers = [node for node in root.walk() for operand in node.operands if operand is x]
    return readers[0] if len(readers) == 1 else None


def _factor(node: Expr | None, x: Expr) -> float | None:
    """Returns c if the node is `x * c`, by a multiplication or a division."""
    if node is None or node.name not in ("mul", "div") or (node.name == "div" and node.operands[0] is not x):
        return None
    number = node.operands[node.operands[0] is x].number
    return None if not number else number if node.name == "mul" else 1 / number


def _with_scale_or_cap(scoring: Scoring) -> Scoring | None:
    """Moves the first step of the score into `scale` if it is a constant factor, or `softcap` if it is `c * tanh`."""
    given, features = scoring.given, static_shape(scoring.operands[0])[-1]
    scale = scoring.options.get("scale", features and features**-0.5)
    if scale is None or scoring.options.get("softcap") or (step := _only_reader(scoring.score, given)) is None:
        return None
    is_cap = step.name == "tanh"
    source, last = (step, _only_reader(scoring.score, step)) if is_cap else (given, step)
    factor = _factor(last, source)
    if last is None or factor is None or (is_cap and factor < 0) or not _SCALES[0] < abs(scale * factor) < _SCALES[1]:
        return None
    softcap = factor if is_cap else None
    return scoring.having(substituted(scoring.score, {last: given}), scale=scale * factor, softcap=softcap)


def with_attributes(scoring: Scoring) -> Scoring:
    """Returns the attention with as much of its score as possible in `scale` and `softcap`."""
    while (shorter := _with_scale_or_cap(scoring)) is not None:
        scoring = shorter
    return scoring


def _long_functions_of_distance(root: Expr) -> list[Expr]:
    """Returns the largest parts of a score that are long, and read the query and the key only as `key - query`."""
    by_distance: dict[Expr, bool] = {}
    for node in root.walk():
        parts = node.operands
        if node.name == "affine":
            is_balanced = not (affine(node).coefficient(QUERY) + affine(node).coefficient(KEY)).terms
            by_distance[node] = is_balanced and all(by_distance[each] or each.name == "index" for each in parts)
        else:
            by_distance[node] = all(map(by_distance.__getitem__, parts)) if parts else node.axes <= {BATCH, HEAD}
    largest = [each for node in root.walk() if not by_distance[node] for each in node.operands if by_distance[each]]
    return [each for each in dict.fromkeys(largest) if SCORE not in each.axes and _is_long(each)]


def _is_long(x: Expr) -> bool:
    work = [each for each in x.walk() if each.is_per_score and each.name != "convert"]
    return any(map(is_costly, work)) or (any(each.name == "load" for each in work) and len(work) > _MAX_GATHER_OPS + 1)


def _shared_gathers(scoring: Scoring) -> list[Expr]:
    """Returns the largest parts of a score that the batch shares, and that gather by a stored index for each score."""
    shared = {node for node in scoring.score.walk() if not node.axes & {SCORE, BATCH}}
    largest = [each for node in scoring.score.walk() if node not in shared for each in node.operands if each in shared]

    def is_gather(x: Expr) -> bool:
        subscripts = (node for each in x.operands for node in each.walk()) if x.name == "load" else ()
        return any(
            node.is_per_score and node.name in ("read", "load") and not _is_made_here(node) for node in subscripts
        )

    return [each for each in dict.fromkeys(largest) if scoring.domain[BATCH] != 1 and any(map(is_gather, each.walk()))]


def _is_made_here(load: Expr) -> bool:
    return isinstance(load.data.owner, kernel.MapOp)


def _table(rewrite: Rewrite, entry: Expr, domain: Shape) -> SSAValue:
    """Returns a tensor of the expression's values, with size 1 along the axes that it does not vary along."""
    shape, body = tuple(size if axis in entry.axes else 1 for axis, size in enumerate(domain)), RegionBuilder(rewrite)
    return body.finish(kernel.MapOp, [emit(body, entry)], [tensor_type(shape, entry.element)], shape).results[0]


@predicate
def has_shared_gather(out: SSAValue) -> bool:
    return bool(_shared_gathers(Scoring.of(out)))


@builder
def with_gathers_stored(rewrite: Rewrite, out: SSAValue) -> Sequence[SSAValue]:
    scoring = Scoring.of(out)
    point, reads = point_of(scoring.domain), {}
    for gather in _shared_gathers(scoring):
        narrow = (
            gather.operands[0] if gather.name == "convert" and gather.operands[0].element.is_storage_only else gather
        )
        reads[narrow] = read_at(_table(rewrite, narrow, scoring.domain), point)
    return scoring.having(substituted(scoring.score, reads)).build(rewrite)


@predicate
def has_long_function_of_distance(out: SSAValue) -> bool:
    return bool(_long_functions_of_distance(Scoring.of(out).score))


@builder
def with_tables_by_distance(rewrite: Rewrite, out: SSAValue) -> Sequence[SSAValue]:
    """Computes each such function once for each distance, in a kernel.map, and loads it from there."""
    scoring, loads = Scoring.of(out), {}
    *outer, queries, keys = scoring.domain
    *outer_point, query, key = point_of(scoring.domain)
    distances = maximum(queries + keys - 1, 0)
    for function in _long_functions_of_distance(scoring.score):
        entry = substituted(function, {query: affine(queries - 1).expr(), key: index(KEY, distances)})
        table, distance = _table(rewrite, entry, (*outer, 1, distances)), affine(key) - affine(query) + queries - 1
        loads[function] = expressions.access(table, broadcast_point(table, (*outer_point, ZERO, distance.expr())))
    return scoring.having(substituted(scoring.score, loads)).build(rewrite)
