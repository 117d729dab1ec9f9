"""Translates linalg's named ops. Each is a structured op whose maps and body follow from its name."""

import re
from collections.abc import Callable, Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineDimExpr, AffineExpr, AffineMap

from opfuse.dialects.locations import name_of
from opfuse.dialects.values import element, rank
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg.arithmetic import apply, convert
from opfuse.passes.importing.linalg.context import Ops, Scope, Value, element_of_type, option, translates
from opfuse.passes.importing.linalg.generic import projection
from opfuse.passes.importing.linalg.structured import Nest
from opfuse.support.elements import I1, Kind

_CONTRACTIONS = {  # as einsum writes them
    "dot": "k,k,",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "matmul": "mk,kn,mn",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "batch_matvec": "bmk,bk,bm",
    "batch_vecmat": "bk,bkn,bn",
    "batch_matmul": "bmk,bkn,bmn",
    "batch_matmul_transpose_a": "bkm,bkn,bmn",
    "batch_matmul_transpose_b": "bmk,bnk,bmn",
    "batch_reduce_matmul": "bmk,bkn,mn",
    "mmt4d": "mkac,nkbc,mnab",
    "batch_mmt4d": "zmkac,znkbc,zmnab",
    "contract": "",
}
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

# The scalar op for floats, and for integers.
_BY_KIND = {
    **{name: (f"{name}f", f"{name}i") for name in ("add", "sub", "mul", "abs")},
    **{name: (f"{name}imumf", f"{name}si") for name in ("max", "min")},
    **{f"{name}_signed": (f"{name}imumf", f"{name}si") for name in ("max", "min")},
    **{f"{name}_unsigned": (f"{name}f", f"{name}ui") for name in ("max", "min", "div")},
    "div": ("divf", "divsi"),
    "sum": ("addf", "addi"),
}
_FUNCTIONS: dict[str, Callable[..., SSAValue]] = {
    "copy": lambda ops, x: x,
    "square": lambda ops, x: ops("mul", x, x),
    "reciprocal": lambda ops, x: ops("div", 1, x),
}
_PLAIN = ("exp", "log", "ceil", "floor", "negf", "round", "sqrt", "rsqrt", "tanh", "erf", "powf", "select")


def _names(names: Sequence[str]) -> list[str]:
    return [f"linalg.{name}" for name in names]


def _scalar_op(ops: Ops, name: str, *operands: SSAValue) -> SSAValue:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](ops, *operands)
    return apply(ops, _for_element(name, operands[0]), *operands)


def _for_element(name: str, x: SSAValue) -> str:
    if element(x) is I1 and name in ("add", "sum"):
        return "ori"
    return _BY_KIND[name][element(x).kind is not Kind.FLOAT] if name in _BY_KIND else name


def _enumerated(op: Operation, name: str) -> str:
    """Returns the last word of an attribute such as `#linalg.type_fn<cast_unsigned>`, or ""."""
    return "".join(re.findall(r"\w+", str(option(op, name, "")))[-1:])


def _inputs(nest: Nest, op: Operation) -> list[SSAValue]:
    """Returns the inputs' elements, cast to the result's type."""
    to, is_unsigned = element(nest.init(0)), _enumerated(op, "cast") == "cast_unsigned"
    pairs = zip(nest.elements[:-1], op.operand_types, strict=False)
    return [convert(nest.scope.ops, nest.scope.tensor(x, element_of_type(t)), to, is_unsigned) for x, t in pairs]


def _maps(op: Operation, default: Sequence[AffineMap]) -> Sequence[AffineMap]:
    return [each.data for each in option(op, "indexing_maps", [])] or default


def _sum_of_products(scope: Scope, op: Operation, maps: Sequence[AffineMap], operands: Sequence[Value]) -> SSAValue:
    nest = Nest.of(scope, op, maps, operands)
    product = _scalar_op(scope.ops, "mul", *_inputs(nest, op))
    return nest.accumulated(0, _for_element("sum", product), [product], is_matmul="conv" not in name_of(op))


@translates(*_names(list(_CONTRACTIONS)))
def _contraction(scope: Scope, op: Operation, *operands: Value) -> SSAValue:
    terms = _CONTRACTIONS[name_of(op).removeprefix("linalg.")].split(",")
    loops = list(dict.fromkeys(terms[-1] + terms[0]))
    default = [projection(len(loops), list(map(loops.index, term))) for term in terms]
    return _sum_of_products(scope, op, _maps(op, default), operands)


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


@translates(*_names(_CONVOLUTIONS))
def _convolution(scope: Scope, op: Operation, *operands: Value) -> SSAValue:
    _, count, *layouts = name_of(op).removeprefix("linalg.").removeprefix("depthwise_").split("_")
    source, window = layouts or ["dhw"[-int(count[0]) :]] * 2
    result = source + "m" * ("m" in window) if "depthwise" in name_of(op) else source.replace("c", "f")
    return _sum_of_products(scope, op, _window_maps(op, source, window, result), operands)


@translates(*_names(_POOLINGS))
def _pooling(scope: Scope, op: Operation, *operands: Value) -> SSAValue:
    _, layout, kind = name_of(op).split("_")
    nest = Nest.of(scope, op, _window_maps(op, layout, re.sub("[nc]", "", layout), layout), operands)
    return nest.accumulated(0, _for_element(kind, nest.init(0)), _inputs(nest, op)[:1])


@translates(*_names([*_BY_KIND, *_FUNCTIONS, *_PLAIN, "elementwise", "elemwise_unary", "elemwise_binary", "fill"]))
def _elementwise(scope: Scope, op: Operation, *operands: Value) -> SSAValue:
    name = _enumerated(op, "kind") or _enumerated(op, "fun") or name_of(op).removeprefix("linalg.")
    loops = rank(scope.tensor_for(op.operands[-1]))
    is_scalar = [not isinstance(each, SSAValue) or not rank(each) for each in operands]
    nest = Nest.of(scope, op, _maps(op, [projection(loops, range(0 if e else loops)) for e in is_scalar]), operands)
    if name == "select":
        return nest.result(0, scope.ops("select", *nest.elements[:-1]))  # type: ignore[arg-type]
    try:
        return nest.result(0, _scalar_op(scope.ops, "copy" if name == "fill" else name, *_inputs(nest, op)))
    except KeyError:
        raise Unsupported(f"opfuse has no '{name}'") from None


@translates("linalg.transpose")
def _transpose(scope: Scope, op: Operation, x: SSAValue, init: SSAValue) -> SSAValue:
    return scope.ops.transposed(x, option(op, "permutation"))


@translates("linalg.broadcast")
def _broadcast(scope: Scope, op: Operation, x: SSAValue, init: SSAValue) -> SSAValue:
    kept = [axis for axis in range(rank(init)) if axis not in option(op, "dimensions")]
    nest = Nest.of(scope, op, [projection(rank(init), kept), AffineMap.identity(rank(init))], [x, init])
    return nest.result(0, nest.elements[0])


@translates("linalg.softmax")
def _softmax(scope: Scope, op: Operation, x: SSAValue, init: SSAValue) -> SSAValue:
    return scope.ops("softmax", x, axis=option(op, "dimension"))
