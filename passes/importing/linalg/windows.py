"""Translates linalg's convolutions and poolings. The name of each gives its operands' layouts, such as nhwc."""

import re
from contextlib import suppress

from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap

from opfuse.dialects.locations import name_of
from opfuse.dialects.values import element
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.access import in_loop_order
from opfuse.passes.importing.linalg.context import Scope, option, translates
from opfuse.passes.importing.linalg.named import cast_inputs, for_element, in_linalg, sum_of_products
from opfuse.passes.importing.linalg.structured import Nest

_CONVOLUTIONS = (
    *("conv_1d", "conv_2d", "conv_3d", "conv_1d_nwc_wcf", "conv_1d_ncw_fcw"),
    *("conv_2d_nhwc_hwcf", "conv_2d_nhwc_fhwc", "conv_2d_nchw_fchw", "conv_3d_ndhwc_dhwcf", "conv_3d_ncdhw_fcdhw"),
    *("conv_2d_ngchw_fgchw", "conv_2d_ngchw_gfchw", "conv_2d_nhwgc_gfhwc"),
    *(f"depthwise_conv_1d_{layout}" for layout in ("nwc_wc", "ncw_cw", "nwc_wcm")),
    *(f"depthwise_conv_2d_{layout}" for layout in ("nhwc_hwc", "nchw_chw", "nhwc_hwcm")),
    *(f"depthwise_conv_3d_{layout}" for layout in ("ndhwc_dhwc", "ncdhw_cdhw", "ndhwc_dhwcm")),
)
_POOLINGS = [
    f"pooling_{layout}_{kind}" for layout in ("nwc", "ncw", "nhwc", "nchw", "ndhwc") for kind in ("sum", "max", "min")
]


def _window_maps(op: Operation, source: str, window: str, result: str) -> list[AffineMap]:
    """Returns the maps for layouts such as "nhwc". In the source, each of d, h and w slides a window along its axis."""
    spatial = [letter for letter in source if letter in "dhw"]
    window = "".join(letter.upper() if letter in spatial else letter for letter in window)
    loops = list(dict.fromkeys(result + window))
    strides, dilations = (option(op, name, [1] * len(spatial)) for name in ("strides", "dilations"))

    def index(letter: str, slides: bool) -> AffineExpr:
        own = AffineDimExpr(loops.index(letter))
        if not slides or letter not in spatial:
            return own
        axis = spatial.index(letter)
        return own * int(strides[axis]) + AffineDimExpr(loops.index(letter.upper())) * int(dilations[axis])

    layouts = ((source, True), (window, False), (result, False))
    return [AffineMap(len(loops), 0, tuple(index(each, slides) for each in layout)) for layout, slides in layouts]


def _as_reduce_window(
    nest: Nest, op: Operation, layout: str, kind: str, operands: tuple[SSAValue, ...], has_weights: bool
) -> SSAValue | None:
    """Returns the result of an op that keeps channels apart, or None if `opf.reduce_window` cannot express it."""
    (x, window, init), ops = operands, nest.scope.ops
    axes = [axis for axis, letter in enumerate(layout) if letter in "dhw"]
    weights = [ops.shaped(window, [1, *ops.shape(window)])] if has_weights else []
    sizes = [ops.shape(weights[0])[axis] for axis in axes] if has_weights else list(ops.shape(window))
    if element(x) is element(init) and all(isinstance(size, int) for size in sizes):
        with suppress(Unsupported):
            steps = {name: option(op, name) for name in ("strides", "dilations")}
            total = ops("reduce_window", x, *weights, kind=kind, axes=axes, window=sizes, **steps)
            for axis in axes:  # the result need not use all of x
                total = ops.part(total, axis, 0, ops.shape(init)[axis])
            labels = [None if size == 1 else loop for size, loop in zip(ops.shape(init), nest.outputs[0], strict=True)]
            return nest.combined(0, for_element(kind, init), [in_loop_order(nest.scope, total, labels)])
    return None


@translates(*in_linalg(_CONVOLUTIONS))
def _convolution(scope: Scope, op: Operation, *operands: SSAValue) -> SSAValue:
    _, count, *layouts = name_of(op).removeprefix("linalg.").removeprefix("depthwise_").split("_")
    source, window = layouts or ["dhw"[-int(count[0]) :]] * 2
    result = source + "m" * ("m" in window) if "depthwise" in name_of(op) else source.replace("c", "f")
    nest = Nest.of(scope, op, _window_maps(op, source, window, result), operands)
    direct = _as_reduce_window(nest, op, source, "sum", operands, True) if source == f"n{window}" == result else None
    return direct or sum_of_products(nest, op, is_matmul=False)


@translates(*in_linalg(_POOLINGS))
def _pooling(scope: Scope, op: Operation, *operands: SSAValue) -> SSAValue:
    _, layout, kind = name_of(op).split("_")
    nest = Nest.of(scope, op, _window_maps(op, layout, re.sub("[nc]", "", layout), layout), operands)
    direct = _as_reduce_window(nest, op, layout, kind, operands, False)
    return direct or nest.accumulated(0, for_element(kind, nest.init(0)), cast_inputs(nest, op)[:1])
