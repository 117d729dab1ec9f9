"""The import-stablehlo pass."""

from dataclasses import dataclass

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
from opfuse.passes.importing.stablehlo import indexing, plain, regions  # noqa: F401 (they fill the table)
from opfuse.passes.importing.stablehlo.table import TRANSLATORS, Source
from opfuse.support.elements import BY_TYPE
from opfuse.text.module import first_foreign, functions, is_foreign, name_exactly
from opfuse.text.verify import verify


@dataclass(frozen=True)
class ImportStablehlo(ModulePass):
    """Translates StableHLO, as JAX prints it in generic form, to opf. It leaves any other program alone."""

    name = "import-stablehlo"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if first_foreign(op) is None:
            return
        for each in list(op.walk()):
            if name_of(each) == "stablehlo.composite":
                _call_decomposition(each)
            elif each.parent_op() is op and is_foreign(each):
                Rewriter.erase_op(each)
        _place_callees_at_their_calls(op)
        verify(op)
        Inline().apply(ctx, op)  # first, since a reduction's start or a sort's iota may come from the caller
        op.attributes = {name: held for name, held in op.attributes.items() if not name.startswith("mhlo.")}
        for function in functions(op):
            for each in list(filter(is_foreign, function.body.ops)):
                _translate(each)
            Dce().run(function)
            _tidy_signature(function)
        verify(op)


def _call_decomposition(composite: Operation) -> None:
    callee = composite.get_attr_or_prop("decomposition")
    if not isinstance(callee, SymbolRefAttr):
        raise error_at(composite, "expected the attribute 'decomposition', a symbol")
    call = func.CallOp(callee, composite.operands, composite.result_types)
    call.location = composite.location
    Rewriter.replace_op(composite, call)


def _place_callees_at_their_calls(module: ModuleOp) -> None:
    """The ops of jax.numpy's own functions have no place in Python, only in the text. JAX prints callers first."""
    text = location(module)

    def is_in_text(op: Operation) -> bool:
        place = location(op)
        return place is None or (text is not None and place.file == text.file)

    uncalled = {function.sym_name.data: function for function in functions(module)}
    for call in module.walk():
        if isinstance(call, func.CallOp) and not is_in_text(call) and call.callee.string_value() in uncalled:
            for each in filter(is_in_text, uncalled.pop(call.callee.string_value()).walk()):
                each.location = call.location


def _translate(op: Operation) -> None:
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
        raise error_at(op, "has operands or attributes that do not fit together") from None  # nothing has verified it
    Rewriter.replace_op(op, [], results)


def _tidy_signature(function: func.FuncOp) -> None:
    """JAX numbers arguments across functions, and puts their own names in locations, if anywhere."""
    held = (argument.location for argument in function.args)
    names = [each.desc.data if isinstance(each, NameLoc) else "" for each in held]
    are_usable = len(set(names)) == len(names) and all(name.isidentifier() and name.isascii() for name in names)
    for argument, name in zip(function.args, names, strict=True):
        name_exactly(argument, name if are_usable else f"arg{argument.index}")
    function.arg_attrs = function.res_attrs = None
