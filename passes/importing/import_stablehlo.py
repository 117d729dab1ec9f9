"""The import-stablehlo pass."""

from xdsl.context import Context
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, NameLoc, SymbolRefAttr
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.locations import error_at, location, name_of
from opfuse.dialects.values import static_shape
from opfuse.passes.general.cleanup import Dce
from opfuse.passes.general.inline import Inline
from opfuse.passes.importing.builder import Builder, Unsupported
from opfuse.passes.importing.stablehlo import convolution, indexing, plain, regions  # noqa: F401 (they register)
from opfuse.passes.importing.stablehlo.table import TRANSLATORS, Source
from opfuse.support.elements import BY_TYPE
from opfuse.text.foreign import importer_of
from opfuse.text.module import functions, name_exactly
from opfuse.text.verify import verify


class ImportStablehlo(ModulePass):
    """Translates StableHLO, in the generic form that JAX prints, to opf. Any other program is left unchanged."""

    name = "import-stablehlo"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not any(_is_stablehlo(each) for function in functions(op) for each in function.body.ops):
            return
        for each in list(op.walk()):
            if name_of(each) == "stablehlo.composite":
                _call_decomposition(each)
            elif each.parent_op() is op and _is_stablehlo(each):
                Rewriter.erase_op(each)
        _inherit_call_locations(op)
        verify(op)
        Inline().apply(ctx, op)  # first: a reduction's init value or a sort's iota may be defined in the caller
        op.attributes = {name: value for name, value in op.attributes.items() if not name.startswith("mhlo.")}
        for function in functions(op):
            for each in list(filter(_is_stablehlo, function.body.ops)):
                _translate(each)
            Dce().run(function)
            _clean_signature(function)
        verify(op)


def _is_stablehlo(op: Operation) -> bool:
    return importer_of(op) == ImportStablehlo.name


def _call_decomposition(composite: Operation) -> None:
    """Replaces a stablehlo.composite by a call to the function that defines it."""
    callee = composite.get_attr_or_prop("decomposition")
    if not isinstance(callee, SymbolRefAttr):
        raise error_at(composite, "expected the attribute 'decomposition', a symbol")
    call = func.CallOp(callee, composite.operands, composite.result_types)
    call.location = composite.location
    Rewriter.replace_op(composite, call)


def _inherit_call_locations(module: ModuleOp) -> None:
    """Gives the ops of a called function the location of its first call, if they have no Python location of their own.

    The ops inside jax.numpy's functions are located only in the StableHLO text, which a user never sees. One walk
    reaches nested calls too, since JAX prints callers before callees.
    """
    text = location(module)

    def lacks_python_location(op: Operation) -> bool:
        place = location(op)
        return place is None or (text is not None and place.file == text.file)

    unvisited = {function.sym_name.data: function for function in functions(module)}
    for call in module.walk():
        if not isinstance(call, func.CallOp) or lacks_python_location(call):
            continue
        if (callee := unvisited.pop(call.callee.root_reference.data, None)) is not None:
            for each in filter(lacks_python_location, callee.walk()):
                each.location = call.location


def _translate(op: Operation) -> None:
    """Replaces one StableHLO op by opf ops, or raises an error at its location."""
    try:
        if (translate := TRANSLATORS.get(name_of(op).removeprefix("stablehlo."))) is None:
            raise Unsupported
        for value in (*op.operands, *op.results):
            if getattr(value.type, "element_type", None) not in BY_TYPE or None in static_shape(value):
                raise Unsupported(f"it has a value of type {value.type}")
        made = translate(Source(Builder(op), op), *op.operands)
        results = [made] if isinstance(made, SSAValue) else list(made)
        if tuple(result.type for result in results) != tuple(op.result_types):
            raise Unsupported("its result types do not follow from its operands")
    except Unsupported as error:
        raise error_at(op, f"is not supported{str(error) and f': {error}'}") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, VerifyException):
        # StableHLO ops are parsed without a verifier, so a malformed one first fails inside its translator.
        raise error_at(op, "has operands or attributes that do not fit together") from None
    Rewriter.replace_op(op, [], results)


def _clean_signature(function: func.FuncOp) -> None:
    """Names the function's arguments, and drops JAX's attributes on its arguments and results.

    JAX keeps the Python names only in the arguments' locations. If those are missing or unusable, the names are arg0,
    arg1 and so on: JAX's own numbers run on from one function to the next.
    """
    locations = (argument.location for argument in function.args)
    names = [each.desc.data if isinstance(each, NameLoc) else "" for each in locations]
    are_usable = len(set(names)) == len(names) and all(name.isidentifier() and name.isascii() for name in names)
    for argument, name in zip(function.args, names, strict=True):
        name_exactly(argument, name if are_usable else f"arg{argument.index}")
    function.arg_attrs = function.res_attrs = None
