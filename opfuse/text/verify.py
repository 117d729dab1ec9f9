"""Verifies a module one op at a time, so that each error names its op and location."""

from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter

from xdsl.dialects import arith, func, tensor
from xdsl.dialects.builtin import (
    ArrayAttr,
    DenseIntOrFPElementsAttr,
    FloatAttr,
    FunctionType,
    IndexType,
    IntegerAttr,
    ModuleOp,
    NoneAttr,
    StringAttr,
    SymbolRefAttr,
    TensorType,
    UnitAttr,
    UnrankedTensorType,
)
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects import kernel, launch, opf
from opfuse.dialects.base import Op
from opfuse.dialects.locations import error_at, location, name_of
from opfuse.dialects.shapes import BOUNDS, Shapes, dimension_names, stated_bounds
from opfuse.dialects.sizes import SIZE_ARITHMETIC, fits_64_bits
from opfuse.dialects.symbols import lookup_symbol
from opfuse.dialects.values import is_index, is_tensor, rank
from opfuse.support.elements import BY_TYPE, ELEMENTS
from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.support.version import VERSION
from opfuse.text.foreign import is_opaque
from opfuse.text.module import first_foreign

MAX_RANK = 16
_ARGUMENT_ATTRIBUTES = ("opf.dims", "opf.donate", *BOUNDS)
_DECLARATIONS = ("sdy.mesh", "ml_program.global", "util.global")  # which the importers drop
_TAKES_TENSORS = (kernel.LoadOp, kernel.ScatterOp, kernel.YieldOp)  # among the ops in a region


def verify(module: ModuleOp) -> None:
    _check_version(module)
    names: set[str] = set()
    is_imported = first_foreign(module) is None  # otherwise the importer checks the ops and their types
    for op in module.ops:
        if name_of(op) in _DECLARATIONS or is_opaque(op):
            continue
        if not isinstance(op, func.FuncOp | launch.SourceOp):
            raise error_at(op, "is expected inside a func.func")
        if is_imported:
            _verify_arguments(op)
            _verify_op(op)
        else:
            _verify_structure(op)
        if op.sym_name.data in names:
            raise error_at(op, f"defines @{op.sym_name.data} a second time")
        names.add(op.sym_name.data)
    for op in module.ops:
        if isinstance(op, func.FuncOp) and not op.is_declaration and is_imported:
            _verify_block(op.body.block, False, set())
    callees_first(module)


@contextmanager
def _errors_at(op: Operation) -> Iterator[None]:
    try:
        yield
    except VerifyException as error:
        raise error_at(op, str(error).partition("\n")[0]) from None


def _verify_structure(function: Operation) -> None:
    """Checks only the `func` ops of a function that is yet to be imported. The importer checks the rest."""
    ops = [op for block in _blocks_of(function) for op in block.ops]
    if ops and name_of(ops[-1]) == "stablehlo.return":
        raise error_at(function, "is not supported: it belongs to a custom call, such as lax.approx_max_k's")
    for op in (function, *ops):
        if isinstance(op, func.FuncOp | func.CallOp | func.ReturnOp):
            with _errors_at(op):
                _check_upstream(op, is_imported=False)


def callees_first(module: ModuleOp) -> list[str]:
    """Returns the function names, callees first. Recursion is an error, since with no branches it could never end."""
    bodies = {op.sym_name.data: op for op in module.ops if isinstance(op, func.FuncOp) and not op.is_declaration}
    callees = {
        name: [op.callee.string_value() for op in function.body.block.ops if isinstance(op, func.CallOp)]
        for name, function in bodies.items()
    }
    try:
        return list(TopologicalSorter(callees).static_order())
    except CycleError as error:
        cycle = error.args[1][::-1]
        raise error_at(bodies[cycle[0]], f"calls itself: {' -> '.join(f'@{name}' for name in cycle)}") from None


def _check_version(module: ModuleOp) -> None:
    stamp = module.attributes.get(launch.VERSION_STAMP)
    if stamp is not None and stamp != StringAttr(VERSION):
        message = f"this was lowered by opfuse {stamp}, and this is {VERSION}: lower the opf program again"
        raise OpfuseError(message, location(module))


def _verify_block(block: Block, in_kernel: bool, verified: set[object]) -> None:
    """Verifies a block's ops. `verified` caches the signatures that have passed, since most programs repeat a few."""
    defined: set[SSAValue] = set(block.args)
    for op in block.ops:
        if not defined.issuperset(op.operands):
            raise error_at(op, "uses a value that is not defined before it, in its own region")
        if is_opaque(op) and not in_kernel:
            _verify_opaque(op)
        elif isinstance(op, opf.ElementwiseOp | opf.MatmulOp) and not (op.properties or op.attributes or op.regions):
            key = (type(op), in_kernel, len(op.results), *(id(value.type) for value in (*op.operands, *op.results)))
            if key not in verified:
                _verify_op(op, in_kernel)
                verified.add(key)
        else:
            if isinstance(op, kernel.KernelOp):  # first, since the kernel's own checks look into its region
                _verify_arguments(op)
                for inner in _blocks_of(op):
                    _verify_block(inner, not isinstance(op, kernel.RouteOp), verified)  # a route holds kernels
            _verify_op(op, in_kernel)
        defined.update(op.results)


def _verify_opaque(op: Operation) -> None:
    """An op of an unknown dialect may have results of any type, as long as only such ops read those that opf lacks."""
    for result in op.results:
        for use in result.uses:
            if not is_opaque(use.operation) and use.operation.parent is op.parent:
                with _errors_at(use.operation):
                    _check_type(result.type)
                    if not is_tensor(result) and not is_index(result):
                        raise VerifyException(f"expected a tensor or an index, got {result.type}")


def _blocks_of(op: Operation) -> list[Block]:
    return [block for nested in op.regions for block in nested.blocks]


def _verify_arguments(op: Operation) -> None:
    with _errors_at(op):
        for block in _blocks_of(op):
            for argument in block.args:
                _check_type(argument.type)


def _verify_op(op: Operation, in_kernel: bool = False) -> None:
    with _errors_at(op):
        for result in op.results:
            _check_type(result.type)
        if isinstance(op, Op):
            op.check()
        else:
            _check_upstream(op)
        _check_level(op, in_kernel)


def _check_type(type: Attribute) -> None:
    if isinstance(type, UnrankedTensorType):
        raise VerifyException(f"expected a ranked tensor, got the unranked {type}; write ? for unknown sizes")
    if isinstance(type, TensorType) and not isinstance(type.encoding, NoneAttr):
        raise VerifyException(f"expected a tensor with no encoding, got {type}")
    if isinstance(type, TensorType) and (len(type.shape) > MAX_RANK or any(size >= 2**62 for size in type.get_shape())):
        raise VerifyException(f"expected a tensor of rank {MAX_RANK} or less, with sizes below 2^62")
    inner = type.element_type if isinstance(type, TensorType) else type
    if inner not in BY_TYPE and not isinstance(type, IndexType):
        known = ", ".join(element.name for element in ELEMENTS)
        raise VerifyException(f"expected an index or a tensor of {known}, got {type}")


def _check_level(op: Operation, in_kernel: bool) -> None:
    """Checks that kernel regions compute on scalars, and functions on tensors and `index` values."""
    if isinstance(op, kernel.YieldOp) and isinstance(op.parent_op(), kernel.RouteOp):
        return
    if not in_kernel:
        if isinstance(op, kernel.POINT_OPS):
            raise VerifyException("is expected inside a kernel's region")
        for value in op.results:
            if not is_tensor(value) and not is_index(value):
                raise VerifyException(f"expected a tensor or an index, got {value.type}; try tensor<{value.type}>")
    elif not isinstance(op, _TAKES_TENSORS) and any(map(is_tensor, (*op.operands, *op.results))):
        raise VerifyException("expected scalars inside a kernel's region")


def _check_upstream(op: Operation, is_imported: bool = True) -> None:
    if isinstance(op, func.CallOp):
        _check_call(op)
        return
    if isinstance(op, func.ReturnOp):
        _check_return(op)
    elif isinstance(op, func.FuncOp | launch.SourceOp) and not isinstance(op.parent_op(), ModuleOp):
        raise VerifyException("is expected outside any function")
    elif not isinstance(op, (func.FuncOp, launch.SourceOp, arith.ConstantOp, tensor.DimOp, *SIZE_ARITHMETIC)):
        raise VerifyException("is not supported; docs/dialect.md lists the ops")
    op.verify_()
    if isinstance(op, func.FuncOp):
        _check_function(op, is_imported)
    elif isinstance(op, arith.ConstantOp):
        if not isinstance(op.value, DenseIntOrFPElementsAttr | IntegerAttr | FloatAttr):
            raise VerifyException("expected a number or a dense<...> value")
        if isinstance(op.value, IntegerAttr) and is_index(op.result) and not fits_64_bits(op.value.value.data):
            raise VerifyException("expected an index that fits in 64 bits")
    elif type(op) in SIZE_ARITHMETIC and not is_index(op.results[0]):
        raise VerifyException(f"expected index operands, got {op.results[0].type}; opf has the tensor ops")
    elif isinstance(op, tensor.DimOp):
        Shapes().visit(op)


def _check_call(call: func.CallOp) -> None:
    """Verifies a func.call. It replaces xDSL's verifier, which scans the whole module for each call."""
    if not isinstance(call.properties.get("callee"), SymbolRefAttr):
        raise VerifyException("expected the attribute 'callee', a symbol")
    if len(call.properties) > 1 or call.regions or call.successors:
        raise VerifyException("expected no property but 'callee', and no regions or successors")
    callee = lookup_symbol(call, call.callee)
    if not isinstance(callee, func.FuncOp) or callee.is_declaration:
        raise VerifyException(f"expected {call.callee} to be a function with a body")
    given = FunctionType.from_lists(call.operand_types, call.result_types)
    if given != (declared := callee.properties.get("function_type")):
        raise VerifyException(f"expected the type of {call.callee}, {declared}, got {given}")


def _check_return(op: func.ReturnOp) -> None:
    function = op.parent_op()
    if not isinstance(function, func.FuncOp) or op.next_op is not None:
        raise VerifyException("is expected only at the end of a function")
    if function.function_type.outputs.data != tuple(op.operand_types):
        declared, given = (", ".join(map(str, types)) for types in (function.function_type.outputs, op.operand_types))
        raise VerifyException(f"expected the function's result types ({declared}), got ({given})")


def _check_function(function: func.FuncOp, is_imported: bool) -> None:
    if function.is_declaration:
        return
    if len(function.body.blocks) != 1 or function.get_return_op() is None:
        raise VerifyException("expected a body of one block that ends in return")
    for argument in function.args:
        is_scalar = not is_imported and argument.type in BY_TYPE  # import-linalg makes it a tensor
        if not is_tensor(argument) and not is_index(argument) and not is_scalar:
            raise VerifyException(f"expected %{argument.name_hint} to be a tensor or an index, got {argument.type}")
    if function.arg_attrs is None:
        return
    if len(function.arg_attrs) != len(function.args):
        raise VerifyException("expected one entry of arg_attrs for each argument")
    for argument, attributes in zip(function.args, function.arg_attrs, strict=True):
        for name, value in attributes.data.items():
            _check_argument_attribute(argument, name, value)


def _check_argument_attribute(argument: SSAValue, name: str, value: Attribute) -> None:
    if name == "opf.dims":
        if not isinstance(value, ArrayAttr) or not len(value) == len(dimension_names(argument)) == rank(argument):
            raise VerifyException(f"expected opf.dims of %{argument.name_hint} to list {rank(argument)} strings")
    elif name in BOUNDS:
        sizes = 1 if is_index(argument) else rank(argument)
        if not isinstance(value, ArrayAttr) or not len(value) == len(stated_bounds(argument, name)) == sizes:
            raise VerifyException(f"expected {name} of %{argument.name_hint} to list {sizes} integers")
    elif name == "opf.donate":
        if not is_tensor(argument) or value not in (UnitAttr(), IntegerAttr.from_bool(True)):
            raise VerifyException("expected opf.donate to be a flag on a tensor")
    elif name.startswith("opf.") or "." not in name:
        raise VerifyException(f"has no argument attribute '{name}'{did_you_mean(name, _ARGUMENT_ATTRIBUTES)}")
