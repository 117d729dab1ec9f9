"""The import-linalg pass."""

from xdsl.context import Context
from xdsl.dialects import builtin, func
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Attribute, Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import VerifyException

from opfuse.dialects.base import Op, to_attribute
from opfuse.dialects.locations import error_at, name_of
from opfuse.dialects.shapes import dimension_names
from opfuse.dialects.sizes import Size, Symbol
from opfuse.dialects.values import is_index, rank
from opfuse.passes.common.base import load_built_in_rules
from opfuse.passes.general.cleanup import Cse, Dce
from opfuse.passes.general.inline import Inline
from opfuse.passes.importing.builder import Unsupported
from opfuse.passes.importing.linalg import generic, tensors, tm_tensor, windows  # noqa: F401 (they register the translators)
from opfuse.passes.importing.linalg.affine import Affine
from opfuse.passes.importing.linalg.arithmetic import constant
from opfuse.passes.importing.linalg.context import (
    TRANSLATORS,
    EqualSizes,
    Ops,
    Scope,
    Value,
    element_of_type,
    option,
    size_of,
    translates,
)
from opfuse.rules.driver import RuleSet
from opfuse.text.foreign import importer_of
from opfuse.text.module import functions, name_exactly
from opfuse.text.verify import verify


class ImportLinalg(ModulePass):
    """Translates linalg on tensors, with tensor, arith and math, to opf. Any other program is left unchanged."""

    name = "import-linalg"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        inner = (each for function in functions(op) for each in function.body.ops)
        if all(importer_of(each) != self.name for each in (*op.ops, *inner)):
            return
        Inline().apply(ctx, op)  # first, since a caller may pass sizes and constants
        bodies = [_Function(function) for function in functions(op)]  # each may refuse, before any is changed
        for body in bodies:
            body.replace_original()
        for each in list(op.ops):
            if importer_of(each) == self.name:  # a global, whose loads have become constants
                Rewriter.erase_op(each)
        verify(op)


@translates("ml_program.global_load", "ml_program.global_load_const", "util.global.load")
def _load(scope: Scope, op: Operation) -> Value:
    """No store is imported, so a global keeps its initial value."""
    module, name = op.get_toplevel_object(), option(op, "global").string_value()
    (found,) = (each for each in module.regions[0].ops if option(each, "sym_name") == name)  # type: ignore[union-attr]
    return constant(scope, found.get_attr_or_prop("value") or found.get_attr_or_prop("initial_value"))


def _as_opf(type: Attribute) -> Attribute:
    """Returns the type that an argument or a result gets. A scalar becomes a tensor of rank 0."""
    if isinstance(type, builtin.IndexType):
        return type
    shape = type.get_shape() if isinstance(type, builtin.TensorType) else ()
    return builtin.TensorType(element_of_type(type).type, shape)


class _Function:
    """The translation of one function, into a new block."""

    def __init__(self, function: func.FuncOp) -> None:
        self._function, self._terminator = function, func.ReturnOp()
        if len(function.body.blocks) != 1 or (returned := function.get_return_op()) is None:
            raise error_at(function, "expected a body of one block that ends in return")
        try:
            self._block = Block([self._terminator], arg_types=[_as_opf(each.type) for each in function.args])
        except Unsupported as error:
            raise error_at(function, f"is not supported: {error}") from None
        self._scope = Scope(Ops(self._terminator), {}, EqualSizes())
        for old, new in zip(function.args, self._block.args, strict=True):
            name_exactly(new, old.name_hint)
            self._scope.values[old] = Affine(Size.of(Symbol(new))) if is_index(new) else new
        for op in function.body.block.ops:
            if name_of(op) in TRANSLATORS or importer_of(op) == ImportLinalg.name:
                self._scope.translate(op)
                continue
            self._terminator.location = op.location
            try:
                if op is returned:
                    self._terminator.operands = [self._operand(each) for each in op.operands]
                else:
                    self._copy(op)
            except (Unsupported, VerifyException) as error:
                raise error_at(op, str(error)) from None

    def _operand(self, old: SSAValue) -> SSAValue:
        """Returns what stands for a value, with the type that its reader declares."""
        ops, value = self._scope.ops, self._scope.values[old]
        if is_index(old):
            return ops.index(size_of(value))
        if isinstance(value, SSAValue) and value.type == old.type:
            return value
        x, type = self._scope.tensor_for(old), _as_opf(old.type)
        return x if x.type == type else ops.reshape(x, ops.shape(x), type)

    def _copy(self, op: Operation) -> None:
        """Keeps an op that is not this pass's to translate, such as one of opf."""
        read = [each for inner in op.walk() for each in inner.operands if each in self._scope.values]
        copy = op.clone({each: self._operand(each) for each in read})
        if isinstance(copy, Op):
            copy.check()
        self._scope.ops.insert(copy, op.location)
        for old, new in zip(op.results, copy.results, strict=True):
            self._scope.values[old] = Affine(Size.of(Symbol(new))) if is_index(new) else new

    def replace_original(self) -> None:
        function = self._function
        names = self._dimension_names()
        function.body.erase_block(0, safe_erase=False)
        function.body.add_block(self._block)
        function.update_function_type()
        if any(map(any, names)):
            held = function.arg_attrs or [builtin.DictionaryAttr({})] * len(names)
            named = ({**old.data, "opf.dims": new} if any(new) else old for old, new in zip(held, names, strict=True))
            function.arg_attrs = builtin.ArrayAttr([to_attribute(each) for each in named])  # type: ignore[misc]
        Cse().run(function)
        RuleSet(load_built_in_rules(generic.__name__, "idioms.rules")).apply(function)
        Dce().run(function)

    def _dimension_names(self) -> list[list[str]]:
        """Gives one name to the dimensions that must be equal, unless the function names its own. Calls check them."""
        names = [[""] * rank(each) for each in self._block.args]
        if any(map(dimension_names, self._function.args)):
            return names
        classes = {id(each): each for each in self._scope.equal.classes.values() if len(each) > 1}
        for number, symbols in enumerate(classes.values()):
            for symbol in symbols:
                names[self._block.args.index(symbol.value)][symbol.axis or 0] = f"s{number}"
        return names
