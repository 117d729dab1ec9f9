"""Plans kernel.route and kernel.counting_sort, which share a launch if the tokens are few."""

from typing import Annotated, Any

from opfuse.backends.base.backend import DeviceLimitError
from opfuse.backends.base.family import Family
from opfuse.backends.base.plan import Kernel, Plan, ceil_div
from opfuse.backends.base.views import View
from opfuse.backends.cuda.codegen import instance
from opfuse.backends.cuda.kernels.routing.source import route_source
from opfuse.backends.cuda.params import Operand, Operands, Struct
from opfuse.dialects.kernel import CountingSortSpec, RouteSpec

_ROUTE, _SORT = "kernels/routing/route.cuh", "kernels/routing/counting_sort.cuh"
_FEW_WARPS, _MANY_WARPS = 8, 32
_MAX_IN_BLOCK = 512  # ids; one block takes quadratic time to sort them
_MAX_TOKENS_IN_BLOCK = 2 * _MANY_WARPS
_MAX_IDS = 2**30


class RouteParams(Struct):
    operands: Annotated[Operands, "Operands<Body, RANK>"]
    tokens: int


class CountingSortParams(Struct):
    ids: Annotated[Operand, "Operand<1>"]
    values: Annotated[Operand, "Operand<1>"]
    order: Annotated[Operand, "Operand<1>"]
    inverse: Annotated[Operand, "Operand<1>"]
    offsets: Annotated[Operand, "Operand<1>"]
    count: int
    groups: int


class RouteAndSortParams(Struct):
    routing: Annotated[RouteParams, "typename Routing::Params"]
    sort: Annotated[CountingSortParams, "typename Sort::Params"]


def _routing(kernel: Kernel[RouteSpec], warps: int) -> tuple[str, RouteParams]:
    operands = [*kernel.inputs, *kernel.outputs]
    rank = max(len(each.shape) for each in operands if isinstance(each, View))
    params = RouteParams(operands=Operands.of(operands, rank), tokens=kernel.outputs[0].shape[0])
    return instance("Route", "Body", rank, warps), params


def plan_route(plan: Plan, kernel: Kernel[RouteSpec]) -> None:
    name, params = _routing(kernel, _FEW_WARPS)
    blocks, shared_bytes = ceil_div(params.tokens, _FEW_WARPS), _FEW_WARPS * kernel.spec.row_bytes
    plan.launch(
        kernel.name,
        _ROUTE,
        kernel.source,
        name,
        blocks=blocks,
        threads=32 * _FEW_WARPS,
        shared_bytes=shared_bytes,
        params=params,
    )


def _is_skipped(kernel: Kernel[CountingSortSpec]) -> bool:
    return 0 < kernel.tensors()[0].count <= kernel.spec.unsorted_up_to


def _sorting(kernel: Kernel[CountingSortSpec], warps: int) -> tuple[str, CountingSortParams]:
    """Returns the sort by one block of that many warps or, with none, by a block for each group."""
    (ids,), (values, order, inverse, offsets) = kernel.tensors(), (Operand.of(view, 1) for view in kernel.outputs)
    if ids.count > _MAX_IDS:
        raise DeviceLimitError(f"a counting sort on the GPU takes {_MAX_IDS:,} ids at most")
    types, groups = (ids.element, kernel.outputs[1].element), kernel.outputs[3].count - 1
    name = instance("SortInBlock", *types, 32 * warps, _MAX_IN_BLOCK) if warps else instance("SortByGroup", *types)
    if _is_skipped(kernel):
        name = instance("KeepOrder", *types, 32 * warps)
    return name, CountingSortParams(
        ids=Operand.of(ids, 1),
        values=values,
        order=order,
        inverse=inverse,
        offsets=offsets,
        count=ids.count,
        groups=groups,
    )


def plan_sort(plan: Plan, kernel: Kernel[CountingSortSpec]) -> None:
    is_small = kernel.tensors()[0].count <= _MAX_IN_BLOCK
    name, params = _sorting(kernel, _MANY_WARPS * is_small)
    blocks = 1 if is_small else params.groups + 2
    title = "keep_order" if _is_skipped(kernel) else "counting_sort"
    plan.launch(title, _SORT, "", name, blocks=blocks, threads=32 * _MANY_WARPS, params=params)


def plan_with_routing(plan: Plan, routing: Kernel[Any], kernel: Kernel[CountingSortSpec]) -> None:
    if not isinstance(routing.spec, RouteSpec) or kernel.tensors()[0].count > _MAX_IN_BLOCK:
        return
    tokens = routing.outputs[0].shape[0]
    if tokens <= _MAX_TOKENS_IN_BLOCK:
        warps = _FEW_WARPS if tokens <= _FEW_WARPS else _MANY_WARPS
        (first, own), (second, others) = _routing(routing, warps), _sorting(kernel, warps)
        plan.launch(
            routing.name if _is_skipped(kernel) else f"{routing.name}_and_sort",
            _ROUTE,
            routing.source,
            instance("RouteAndSort", first, second),
            blocks=1,
            threads=32 * warps,
            shared_bytes=warps * routing.spec.row_bytes,
            params=RouteAndSortParams(routing=own, sort=others),
        )


ROUTE = Family(RouteSpec, route_source, plan_route)
COUNTING_SORT = Family(CountingSortSpec, lambda op: "", plan_sort, plan_with_routing)
