"""Translates linalg's named ops. Each is a structured op whose maps and body follow from its name."""

import re
from collections.abc import Callable, Sequence

from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineMap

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


def in_linalg(names: Sequence[str]) -> list[str]:
    return [f"linalg.{name}" for name in names]


def _scalar_op(ops: Ops, name: str, *operands: SSAValue) -> SSAValue:
    if name in _FUNCTIONS:
        return _FUNCTIONS[name](ops, *operands)
    return apply(ops, for_element(name, operands[0]), *operands)


def for_element(name: str, x: SSAValue) -> str:
    if element(x) is I1 and name in ("add", "sum"):
        return "ori"
    return _BY_KIND[name][element(x).kind is not Kind.FLOAT] if name in _BY_KIND else name


def _enumerated(op: Operation, name: str) -> str:
    """Returns the last word of an attribute such as `#linalg.type_fn<cast_unsigned>`, or ""."""
    return "".join(re.findall(r"\w+", str(option(op, name, "")))[-1:])


def cast_inputs(nest: Nest, op: Operation) -> list[SSAValue]:
    """Returns the inputs' elements, cast to the result's type."""
    to, is_unsigned = element(nest.init(0)), _enumerated(op, "cast") == "cast_unsigned"
    pairs = zip(nest.elements[:-1], op.operand_types, strict=False)
    return [convert(nest.scope.ops, nest.scope.tensor(x, element_of_type(t)), to, is_unsigned) for x, t in pairs]


def _maps(op: Operation, default: Sequence[AffineMap]) -> Sequence[AffineMap]:
    return [each.data for each in option(op, "indexing_maps", [])] or default


def sum_of_products(nest: Nest, op: Operation, is_matmul: bool) -> SSAValue:
    product = _scalar_op(nest.scope.ops, "mul", *cast_inputs(nest, op))
    return nest.accumulated(0, for_element("sum", product), [product], is_matmul)


@translates(*in_linalg(list(_CONTRACTIONS)))
def _contraction(scope: Scope, op: Operation, *operands: Value) -> SSAValue:
    terms = _CONTRACTIONS[name_of(op).removeprefix("linalg.")].split(",")
    loops = list(dict.fromkeys(terms[-1] + terms[0]))
    default = [projection(len(loops), list(map(loops.index, term))) for term in terms]
    return sum_of_products(Nest.of(scope, op, _maps(op, default), operands), op, is_matmul=True)


@translates(*in_linalg([*_BY_KIND, *_FUNCTIONS, *_PLAIN, "elementwise", "elemwise_unary", "elemwise_binary", "fill"]))
def _elementwise(scope: Scope, op: Operation, *operands: Value) -> SSAValue:
    name = _enumerated(op, "kind") or _enumerated(op, "fun") or name_of(op).removeprefix("linalg.")
    name = {"elemwise_unary": "exp", "elemwise_binary": "add"}.get(name, name)  # their default functions
    loops = rank(scope.tensor_for(op.operands[-1]))
    is_scalar = [not isinstance(each, SSAValue) or not rank(each) for each in operands]
    nest = Nest.of(scope, op, _maps(op, [projection(loops, range(0 if e else loops)) for e in is_scalar]), operands)
    if name == "select":
        return nest.result(0, scope.ops("select", *nest.elements[:-1]))  # type: ignore[arg-type]
    try:
        return nest.result(0, _scalar_op(scope.ops, "copy" if name == "fill" else name, *cast_inputs(nest, op)))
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
