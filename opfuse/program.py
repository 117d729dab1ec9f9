"""`opfuse.compile`, and the `Program` that it returns."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.rewriter import Rewriter

from opfuse.backends import registry
from opfuse.backends.base.backend import DeviceLimitError, EntryPoint, Executable, Options
from opfuse.backends.base.plan import Plan
from opfuse.constants import Prelude, move_to_end, split_after_fusion, split_before_fusion
from opfuse.dialects import launch, opf
from opfuse.dialects.donation import final_values, versions
from opfuse.dialects.locations import location
from opfuse.passes.lower.lower_to_launch import needs_kernel
from opfuse.passes.registry import ONE_KERNEL_EACH
from opfuse.pipeline import PassList, Pipeline, RuleList
from opfuse.rules.rewrite import Rewrite
from opfuse.runtime.arrays import Argument, describe, for_caller
from opfuse.runtime.index_checks import IndexChecks
from opfuse.runtime.signature import Signature
from opfuse.support.collector import collector_paused
from opfuse.support.errors import Diagnostic, OpfuseError, quoting
from opfuse.text.foreign import expect_runnable
from opfuse.text.module import Module, copy_of, functions
from opfuse.text.parser import load, parse


@collector_paused()
def compile(
    source: str | Path | ModuleOp,
    *,
    entry: str = "main",
    target: str = "auto",
    pipeline: Pipeline | PassList = "to-kernels",
    rules: RuleList = (),
    tf32: bool = False,
    autotune: bool = False,
    graph: bool = False,
    checked: bool = False,
    constants: Mapping[str, Any] | None = None,
) -> "Program":
    """Compiles one function of a program's text, file or module. A module is left unchanged.

    Kernels are built at the first call that needs them, and kept on disk. `constants` gives arguments that never
    change, by name. Calls leave them out, and the work that depends on them alone runs once, here.
    """
    module, constants = _own_module(source), {} if constants is None else constants
    if not isinstance(constants, Mapping):
        raise OpfuseError(f"expected constants to map arguments' names to arrays, got {type(constants).__name__}")
    with quoting(module.source):
        chosen = registry.resolve(target, lowered_target(module))
        if not isinstance(pipeline, Pipeline):
            lower_for = chosen if registry.backend_for(chosen).lowering else registry.DEFAULT_TARGET
            pipeline = Pipeline(pipeline, target=lower_for, rules=rules)
        elif rules:
            raise OpfuseError("give the rules to the Pipeline, since the pipeline is one")
        compilation = Compilation(module, entry, checked, constants)
        given = [constants[name] for name in compilation.constant_names]
        compilation.signature.bind(given)  # so that a wrong one is found before the passes run
        compilation.slow_path_listeners.append(pipeline._report_remark)
        compilation.run(pipeline)
        may_fall_back = target == "auto" and not lowered_target(module)
        return _load(compilation, chosen, Options(tf32, autotune, graph), may_fall_back, given)


def _load(
    compilation: "Compilation", target: str, options: Options, may_fall_back: bool, constants: Sequence[Any] = ()
) -> "Program":
    """Returns the program on the target or, if it may fall back, on the first later one that can load it."""
    backend = registry.backend_for(target)

    def on_next_target(error: OpfuseError) -> Program:
        return _load(compilation, registry.auto_target(failure=(backend, error)), options, may_fall_back, constants)

    signature, described = compilation.signature.bind(constants)
    try:
        entry = compilation.lower(target, options)
        derived = _run_preludes(compilation.preludes, described, target, options)
        executable = backend.load(replace(entry, signature=signature, constants=derived))
    except OpfuseError as error:
        if not may_fall_back:
            raise
        return on_next_target(error)
    program = Program(compilation, target, executable, on_next_target if may_fall_back else None)
    program._signature, program._constants = signature, dict(zip(compilation.constant_names, constants, strict=True))
    return program


def _run_preludes(
    preludes: Sequence[Prelude], constants: Sequence[Argument], target: str, options: Options
) -> list[Argument]:
    """Returns the constants that the function takes after all its preludes, on the target's device."""
    backend = registry.backend_for(target)

    def kept(arguments: Sequence[Argument]) -> list[Argument]:
        return [each if isinstance(each, int) else backend.keep(each, target) for each in arguments]

    current = kept(constants)
    for prelude in preludes:
        run = compile(prelude.module, target=target, tf32=options.tf32)
        results = run(*(each if isinstance(each, int) else each.array for each in current))
        derived = filter(None, map(describe, results if isinstance(results, tuple) else [results]))
        current = [*(current[number] for number in prelude.kept), *kept(list(derived))]
    return current


def _own_module(source: object) -> Module:
    """Returns a module that `compile` may change."""
    if isinstance(source, ModuleOp):
        return copy_of(source)
    if isinstance(source, Path):
        return load(source)
    if not isinstance(source, str):
        raise OpfuseError(f"expected a program's text, a Path or a module, got {type(source).__name__}")
    if source.endswith(".mlir") and "\n" not in source:
        raise OpfuseError(f"a string is read as the program's text; for a file, pass Path({source!r})")
    return parse(source)


def lowered_target(module: ModuleOp) -> str | None:
    """Returns the target that the module has been lowered for, if any."""
    stamp = module.attributes.get(launch.TARGET_STAMP)
    return stamp.data if isinstance(stamp, StringAttr) else None


def entry_function(module: ModuleOp, name: str = "main") -> func.FuncOp:
    """Returns the function of that name. If there is no @main, the only public function stands in for it."""
    by_name = {function.sym_name.data: function for function in functions(module)}
    public = [function for function in by_name.values() if function.sym_visibility != StringAttr("private")]
    if name == "main" and name not in by_name and len(public) == 1:
        return public[0]
    if name not in by_name:
        known = ", ".join(f"@{each}" for each in by_name) or "no functions"
        raise OpfuseError(f"there is no function @{name}; the program has {known}", location(module))
    return by_name[name]


def inlined_entry(module: ModuleOp, name: str) -> func.FuncOp:
    """Imports and inlines the module in place, and returns that function. Shape inference cannot follow a call."""
    function = entry_function(module, name)
    function.sym_visibility = None  # inlining drops a private function that another calls
    Pipeline("import-stablehlo,import-linalg,inline").run(module)
    return entry_function(module, function.sym_name.data)


class Compilation:
    """The steps of `compile` before and after the user's pipeline. None of them needs a device."""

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
        # Calls are checked against a copy, since rewrites may drop a requirement of the program as it was written.
        self.signature = Signature(entry_function(copy_of(module), self._name))
        self.slow_path_listeners: list[Callable[[Diagnostic], object]] = []
        self._slow_paths: set[Diagnostic] = set()

    @property
    def function(self) -> func.FuncOp:
        return entry_function(self.module, self._name)

    def run(self, pipeline: Pipeline) -> None:
        """Runs the passes, and splits the work on constants off before and after them."""
        if not self.constant_names or lowered_target(self.module):
            pipeline.run(self.module)
            return
        first = len(self.function.args) - len(self.constant_names)
        self.preludes += filter(None, [split_before_fusion(self.function, first)])
        pipeline.run(self.module)
        if not lowered_target(self.module):
            self.preludes += filter(None, [split_after_fusion(self.function, first)])

    def lower(self, target: str, options: Options) -> EntryPoint:
        """Returns the function as the target's back end takes it. Each op that is not yet in a kernel gets its own."""
        module, backend = self.module, registry.backend_for(target)
        if backend.lowering:
            if (earlier := lowered_target(module)) and earlier not in backend.targets:
                raise OpfuseError(f"this program is already lowered for {earlier}, so it cannot run on {target}")
            is_unfinished = any(map(needs_kernel, self.function.body.block.ops))
            module = copy_of(module)
            Pipeline([ONE_KERNEL_EACH if is_unfinished else "", backend.lowering], target=target).run(module)
        function = entry_function(module, self._name)
        return EntryPoint(function, target, self.signature, self.donations, options, self._report_slow_paths)

    def _report_slow_paths(self, plan: Plan) -> None:
        """Tells the listeners of each slow path once. Only a call's sizes and strides show which kernels run."""
        for remark in plan.slow_paths():
            if remark not in self._slow_paths:
                self._slow_paths.add(remark)
                for listener in self.slow_path_listeners:
                    listener(remark)


class Program:
    """What `compile` returns. `target` says where it runs, and `module` holds its kernels' IR."""

    def __init__(
        self,
        compilation: Compilation,
        target: str,
        executable: Executable,
        on_next_target: Callable[[OpfuseError], "Program"] | None = None,
    ) -> None:
        """`on_next_target` loads the program that takes the calls which are beyond this device's limits."""
        self._on_next_target = on_next_target
        self._fallback: Program | None = None
        self._constants: dict[str, Any] = {}  # as they were given
        self.module, self.target, self._executable = compilation.module, target, executable
        self._signature, self._donations = compilation.signature, compilation.donations
        self._result_count, self._index_checks = compilation.result_count, compilation.index_checks
        self._slow_path_listeners = compilation.slow_path_listeners

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Returns one array, or a tuple for any other number of results, of the same kind as the first array given."""
        try:
            given = self._signature.arrange(positional, named)
            if (results := self._executable.run_cached(given)) is None:
                arguments = self._signature.describe(given)
                results = for_caller(self._executable.run(arguments), given, arguments, self._donations)
            if self._index_checks is not None:
                self._index_checks.apply(results)
        except OpfuseError as error:
            if isinstance(error, DeviceLimitError) and self._on_next_target is not None:
                self._fallback = self._fallback or self._on_next_target(error)
                return self._fallback(*positional, **named)
            error.quote(self.module.source)
            raise
        except (MemoryError, RuntimeError) as error:
            for backend in registry.BACKENDS:  # the arrays may be on another device than the target's
                if meaning := backend.explain(error):
                    raise OpfuseError(f"{meaning}: {error}".partition("\n")[0]) from None
            raise
        return results[0] if self._result_count == 1 else tuple(results[: self._result_count])

    def _repr_svg_(self) -> str:
        return self.module._repr_svg_()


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
