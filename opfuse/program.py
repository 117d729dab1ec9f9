"""A compiled function, called like a Python one."""

import sys
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.rewriter import Rewriter

from opfuse.backends.base.plan import TARGETS, Step
from opfuse.backends.base.views import contiguous_strides
from opfuse.backends.cuda.driver.borrowing import borrowing
from opfuse.backends.cuda.driver.contexts import in_context_of, on_device
from opfuse.backends.cuda.driver.discovery import current_gpu, is_gpu_present, usable_gpu
from opfuse.backends.cuda.driver.driver import explained
from opfuse.backends.cuda.driver.executable import Executable, Options, byte_count
from opfuse.backends.cuda.driver.host_arguments import MAX_BYTES
from opfuse.backends.cuda.driver.timing import time_steps
from opfuse.dialects import launch, opf
from opfuse.dialects.donation import final_values, versions
from opfuse.dialects.locations import location
from opfuse.dialects.values import element, is_index
from opfuse.passes.lower.lower_to_launch import needs_kernel
from opfuse.passes.registry import ONE_KERNEL_EACH
from opfuse.pipeline import PassList, Pipeline, RuleList
from opfuse.reference.interpreter import interpret
from opfuse.rules.rewrite import Rewrite
from opfuse.runtime import arrays, dlpack
from opfuse.runtime.arrays import DeviceFramework, Held
from opfuse.runtime.index_checks import IndexChecks
from opfuse.runtime.signature import Signature
from opfuse.support.collector import collector_paused
from opfuse.support.errors import OpfuseError, did_you_mean
from opfuse.text.module import Module, copy_of, functions
from opfuse.text.parser import load, parse

TARGET_CHOICES = ("auto", "cpu", "cuda", *TARGETS)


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
) -> "Program":
    """Compiles one function of a program's text, file or module. A module is left unchanged.

    Kernels are built at the first call that needs them, and kept on disk.
    """
    module = _own_module(source)
    try:
        target = _resolve_target(target, module)
        if not isinstance(pipeline, Pipeline):
            pipeline = Pipeline(pipeline, target="sm_90a" if target == "cpu" else target, rules=rules)
        elif rules:
            raise OpfuseError("give the rules to the Pipeline, since the pipeline is one")
        return Program(module, entry, target, pipeline, Options(tf32, autotune, graph), checked)
    except OpfuseError as error:
        error.quote(module.source)
        raise


def _own_module(source: object) -> Module:
    if isinstance(source, ModuleOp):
        return copy_of(source)
    if isinstance(source, Path):
        return load(source)
    if not isinstance(source, str):
        raise OpfuseError(f"expected a program's text, a Path or a module, got {type(source).__name__}")
    if source.endswith(".mlir") and "\n" not in source:
        raise OpfuseError(f"a string is read as the program's text; for a file, pass Path({source!r})")
    return parse(source)


def _resolve_target(target: str, module: Module) -> str:
    if target not in TARGET_CHOICES:
        hint = did_you_mean(str(target), TARGET_CHOICES)
        raise OpfuseError(f"expected one of the targets {', '.join(TARGET_CHOICES)}, got '{target}'{hint}")
    if isinstance(stamp := module.attributes.get(launch.TARGET_STAMP), StringAttr):
        if target not in ("auto", "cuda", stamp.data):
            raise OpfuseError(f"this program is already lowered for {stamp.data}, so it cannot run on {target}")
        return stamp.data
    if target == "auto":
        try:
            return usable_gpu().best_target if is_gpu_present() else "cpu"
        except OpfuseError as error:
            _warn_once(f"opfuse runs on the cpu target, and not on the GPU: {error.message}")
            return "cpu"
    return current_gpu().best_target if target == "cuda" else target


@cache
def _warn_once(message: str) -> None:
    """Warns at the nearest line that is not opfuse's own."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("opfuse", "contextlib"):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def entry_function(module: ModuleOp, name: str = "main") -> func.FuncOp:
    """The function of that name. With no @main, the only public function stands in for it."""
    by_name = {function.sym_name.data: function for function in functions(module)}
    public = [function for function in by_name.values() if function.sym_visibility != StringAttr("private")]
    if name == "main" and name not in by_name and len(public) == 1:
        return public[0]
    if name not in by_name:
        known = ", ".join(f"@{each}" for each in by_name) or "no functions"
        raise OpfuseError(f"there is no function @{name}; the program has {known}", location(module))
    return by_name[name]


def inlined_entry(module: ModuleOp, name: str) -> func.FuncOp:
    """That function, in `opf` and with no calls, since sizes cannot be followed into one. It changes the module."""
    function = entry_function(module, name)
    function.sym_visibility = None  # inlining drops a private function that another calls
    Pipeline("import-stablehlo,inline").run(module)
    return entry_function(module, function.sym_name.data)


class Program:
    """What `compile` returns. `target` says where it runs, and `module` holds its kernels' IR."""

    def __init__(
        self, module: Module, entry: str, target: str, pipeline: Pipeline, options: Options, checked: bool
    ) -> None:
        self.module, self.target = module, target
        function = inlined_entry(module, entry)
        entry = function.sym_name.data
        for other in functions(module):
            if other is not function:
                Rewriter.erase_op(other)
        self._result_count = len(function.function_type.outputs)
        self._donations = _return_donated_values(function)
        self._index_checks = IndexChecks(function) if checked else None
        # Rewrites may drop a check that the program as written calls for, so calls are held to this copy.
        self._signature = Signature(entry_function(copy_of(module), entry))

        pipeline.run(module)
        self._function = entry_function(module, entry)
        self._executable = None
        if target != "cpu":
            module = copy_of(module)
            is_unfinished = any(map(needs_kernel, self._function.body.block.ops))
            Pipeline([ONE_KERNEL_EACH if is_unfinished else "", "lower-to-cuda"], target=target).run(module)
            current_gpu().architecture_for(target)
            self._executable = Executable(
                entry_function(module, entry), target, self._donations, self._signature, options
            )

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """One array, or a tuple for any other number of results, of the same kind as the first array given."""
        try:
            given = self._signature.arrange(positional, named)
            results = (self._executable and self._executable.run_again(given)) or self._run(given)
            if self._index_checks is not None:
                self._index_checks.apply(results)
        except OpfuseError as error:
            error.quote(self.module.source)
            raise
        except (MemoryError, RuntimeError) as error:
            if failure := explained(error):
                raise failure from None
            raise
        return results[0] if self._result_count == 1 else tuple(results[: self._result_count])

    def _run(self, given: Sequence[Any]) -> list[Any]:
        held = self._signature.hold_all(given)
        is_on_host = any(isinstance(each, Held) and each.device is None for each in held)
        if is_on_host or self._executable is None:  # otherwise the plan checks them
            layouts = [(each.shape, each.strides) if isinstance(each, Held) else each for each in held]
            self._signature.address_check(layouts)(arrays.arrays_and_addresses(held)[1])
        first = next((number for number, each in enumerate(held) if isinstance(each, Held)), None)
        model = None if first is None else held[first]
        assert not isinstance(model, int)
        results = self._run_on_cpu(held, model) if self._executable is None else self._run_on_gpu(held, model)
        if first is not None and model is not None and given[first] is not model.array:
            results = [dlpack.like(given[first], result) for result in results]
        return results

    def _repr_svg_(self) -> str:
        return self.module._repr_svg_()

    def _time_steps(self, arguments: Sequence[Any]) -> list[tuple[Step, float]]:
        assert self._executable is not None
        placed, framework, device = self._on_one_device(self._signature.hold_all(arguments))
        with in_context_of(framework.stream(device), device) as context:
            return time_steps(self._executable.plan_for(placed, context), placed)

    def _run_on_cpu(self, held: Sequence[Held | int], model: Held | None) -> list[Any]:
        self._signature.check_sizes([each.shape if isinstance(each, Held) else each for each in held])
        computed = interpret(
            self._function,
            [each.framework.to_host(each.array) if isinstance(each, Held) else each for each in held],
        )
        with np.errstate(over="ignore"):
            results = [
                int(array) if is_index(value) else np.array(array, element(value).dtype, order="C")
                for value, array in zip(_returned(self._function), computed, strict=True)
            ]
        return self._from_host(results, held, model)

    def _from_host(self, results: list[Any], held: Sequence[Held | int], model: Held | None) -> list[Any]:
        handed = []
        for position, result in enumerate(results):
            donated = held[self._donations[position]] if position in self._donations else None
            if isinstance(donated, Held) and isinstance(result, np.ndarray):
                donated.framework.overwrite(donated, result)
                result = donated.array if donated.shape == result.shape else result
            is_placed = not isinstance(result, np.ndarray) or (isinstance(donated, Held) and result is donated.array)
            handed.append(result if is_placed or model is None else model.framework.from_host(result, model.device))
        return handed

    def _run_on_gpu(self, held: Sequence[Held | int], model: Held | None) -> list[Any]:
        assert self._executable is not None
        placed, framework, device = self._on_one_device(held)
        stream = framework.stream(device)
        with on_device(device), borrowing(placed, framework, device), in_context_of(stream, device) as context:
            results = self._executable.run(placed, framework, context)
        if placed is held and model is not None:
            return results
        for position, result in enumerate(results):  # the caller is on the host, for some arrays at least
            owner = held[self._donations[position]] if position in self._donations else model
            if not isinstance(result, int) and not (isinstance(owner, Held) and owner.device is not None):
                results[position] = framework.to_host(result)
        return self._from_host(results, held, model)

    def _on_one_device(self, held: Sequence[Held | int]) -> tuple[Sequence[Held | int], DeviceFramework, int]:
        tensors = [each for each in held if isinstance(each, Held)]
        leader = next((each for each in tensors if each.device is not None), None)
        framework = arrays.cupy_framework() if leader is None else leader.framework
        device = current_gpu().index if leader is None else leader.device
        assert isinstance(framework, DeviceFramework) and device is not None
        if all(each.device == device for each in tensors):
            return held, framework, device
        placed = list(held)
        for number, each in enumerate(held):
            if isinstance(each, Held) and each.device is None:
                if tensors[0] is leader and number not in self._donations.values() and byte_count(each) <= MAX_BYTES:
                    if each.strides != contiguous_strides(each.shape):
                        placed[number] = arrays.NUMPY.hold(each.framework.to_host(each.array))
                    continue
                contents = each.framework.to_host(each.array).astype(
                    element(self._function.args[number]).dtype, copy=False
                )
                placed[number] = framework.hold(framework.from_host(contents, device))
            elif isinstance(each, Held) and each.device != device:
                name = self._signature.names[number]
                raise OpfuseError(
                    f"the argument '{name}' is on GPU {each.device}, and an earlier one is on GPU {device}"
                )
        return placed, framework, device


def _returned(function: func.FuncOp) -> Sequence[Any]:
    terminator = function.get_return_op()
    assert terminator is not None
    return terminator.operands


def _return_donated_values(function: func.FuncOp) -> dict[int, int]:
    """Makes each donated argument's last value a result, if it is not one, and maps result to argument."""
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
