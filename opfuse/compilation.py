"""The steps from a parsed module to a function that a back end can load. None of them needs a device."""

from collections.abc import Collection

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp
from xdsl.rewriter import Rewriter

from opfuse.backends import registry
from opfuse.constants import Prelude, move_to_end, split_after_fusion, split_before_fusion
from opfuse.dialects import opf
from opfuse.dialects.donation import final_values, versions
from opfuse.passes.lower.lower_to_launch import needs_kernel
from opfuse.passes.registry import ONE_KERNEL_EACH
from opfuse.pipeline import Pipeline
from opfuse.rules.rewrite import Rewrite
from opfuse.runtime.index_checks import IndexChecks
from opfuse.runtime.signature import Signature
from opfuse.support.errors import OpfuseError
from opfuse.text.foreign import expect_runnable
from opfuse.text.module import Module, copy_of, entry_function, functions, lowered_target


def inlined_entry(module: ModuleOp, name: str) -> func.FuncOp:
    """Imports and inlines the module in place, and returns that function. Shape inference cannot follow a call."""
    function = entry_function(module, name)
    function.sym_visibility = None  # inlining drops a private function that another calls
    Pipeline("import-stablehlo,import-linalg,inline").run(module)
    return entry_function(module, function.sym_name.data)


class Compilation:
    """The steps of `compile` before and after the user's pipeline."""

    def __init__(self, module: Module, entry: str, checked: bool = False, constants: Collection[str] = ()) -> None:
        """Reduces the module to its entry function, and adds the results that donation and `checked` need.

        The arguments that `constants` names become its last.
        """
        expect_runnable(function := inlined_entry(module, entry))
        self.module, self._name = module, function.sym_name.data
        for other in functions(module):
            if other is not function:
                Rewriter.erase_op(other)
        self.constant_names = move_to_end(function, constants)
        self.preludes: list[Prelude] = []
        self.result_count = len(function.function_type.outputs)
        self.donations = _return_donated_values(function)
        self.index_checks = IndexChecks(function) if checked else None
        self.signature = Signature.of(function)  # now, since rewrites may drop a requirement of the program as written

    @property
    def function(self) -> func.FuncOp:
        return entry_function(self.module, self._name)

    def run(self, pipeline: Pipeline) -> None:
        """Runs the passes, and splits the work on constants off before and after them."""
        if not self.constant_names or lowered_target(self.module):
            pipeline._run_by_layers(self.module)
            return
        first = len(self.function.args) - len(self.constant_names)
        self.preludes += filter(None, [split_before_fusion(self.function, first)])
        pipeline._run_by_layers(self.module)
        if not lowered_target(self.module):
            self.preludes += filter(None, [split_after_fusion(self.function, first)])

    def lower(self, target: str) -> Module:
        """Returns the module as the target's back end takes it. Each op that is not yet in a kernel gets its own."""
        backend = registry.backend_for(target)
        if not backend.lowering:
            return self.module
        if (earlier := lowered_target(self.module)) and earlier not in backend.targets:
            raise OpfuseError(f"this program is already lowered for {earlier}, so it cannot run on {target}")
        is_unfinished, module = any(map(needs_kernel, self.function.body.block.ops)), copy_of(self.module)
        Pipeline([ONE_KERNEL_EACH if is_unfinished else "", backend.lowering], target=target).run(module)
        return module


def _return_donated_values(function: func.FuncOp) -> dict[int, int]:
    """Makes each donated argument's last value a result, and returns a map from that result to the argument."""
    final, terminator = final_values(function), function.get_return_op()
    assert terminator is not None
    rewrite = Rewrite(terminator)
    for argument, value in final.items():
        if value not in terminator.operands:
            if any(isinstance(each.owner, opf.ReshapeOp) for each in versions(value)):  # in another shape, it is copied
                final[argument] = rewrite.reshape(value, rewrite.shapes[argument], argument.type)
            terminator.operands = [*terminator.operands, final[argument]]
    function.update_function_type()
    return {list(terminator.operands).index(value): argument.index for argument, value in final.items()}
