"""The back end behind `torch.compile(model, backend="opfuse")`."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from opfuse.backends.registry import backend_for
from opfuse.dialects import kernel
from opfuse.frontends.torch.attention import attention_kept_whole
from opfuse.frontends.torch.decompositions import decompositions
from opfuse.frontends.torch.flex_attention import spell_out_flex_attention
from opfuse.frontends.torch.freezing import FrozenProgram, frozen_inputs, model_state
from opfuse.frontends.torch.nodes import source_location, tensors_of
from opfuse.frontends.torch.partition_cache import Part, partition
from opfuse.frontends.torch.program_calls import SavedCall, calling, forward_of, needs_no_wrapper, on_device
from opfuse.frontends.torch.repeated_modules import lower_by_layers
from opfuse.frontends.torch.streams import StreamOps
from opfuse.frontends.torch.weight_guards import check_every_guard, guarding_weights
from opfuse.program import Program, compile
from opfuse.recipe import pipeline_for
from opfuse.support.collector import collector_paused
from opfuse.support.errors import Diagnostic, Location, OpfuseError, did_you_mean
from opfuse.text import bytecode

_OPTIONS = ("strict", "target", "rules", "remarks", "tf32", "autotune", "graph", "freeze")
_MODES: dict[str, dict[str, bool]] = {
    "default": {},
    "reduce-overhead": {"graph": True},
    "max-autotune": {"graph": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}
_shown_warnings: dict[Any, Any] = {}  # lets Python's filters hide a warning that another graph has given
_log = logging.getLogger("opfuse")


def backend(
    graph: GraphModule, examples: Sequence[Any], *, mode: str = "default", options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Returns a function that runs a graph from Dynamo. torch finds it through the package's entry point."""
    try:
        return _Backend(mode, options or {}).compile(graph, examples)
    except OpfuseError as error:
        if _is_ahead_of_time():
            raise
        return partial(_raise, error)  # deferred to the call, since Dynamo would wrap it in BackendCompilerFailed


def _target_for(wanted: str, on_gpu: bool) -> str:
    """Returns the target for a graph. CPU tensors stay on the CPU, unless a back end other than CUDA is named."""
    is_named = wanted != "auto" and backend_for(wanted) is not backend_for("cuda")
    return wanted if on_gpu or is_named else "cpu"


def _guarded_inputs(graph: GraphModule) -> set[str]:
    """Returns the names of the inputs that seldom move, and whose layouts Dynamo's guards fix, such as weights."""
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    inputs = graph.graph.find_nodes(op="placeholder")
    return {
        inputs[position].name
        for position in getattr(metadata, "static_input_indices", ())
        for tensor in (tensors_of(inputs[position]) if position < len(inputs) else ())
        if all(type(each) is int for each in (*tensor.shape, *tensor.stride()))
    }


def _is_ahead_of_time() -> bool:
    """Returns whether the graph comes from aot_compile, which sets these."""
    return bool(torch._functorch.config.force_autograd_cache and torch._functorch.config.bundled_autograd_cache)


def _trace(graph: GraphModule, examples: Sequence[Any], inference: Any, training: Any) -> Callable[..., Any]:
    """Lowers the graph to ATen ops, which go to one of the two compilers."""
    with attention_kept_whole(graph):
        compiled: Callable[..., Any] = aot_autograd(
            inference_compiler=inference,
            fw_compiler=training,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(graph, examples)
    return compiled


def _boxed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns the function in AOTAutograd's calling convention, which passes one list."""

    def call(arguments: list[Any]) -> Any:
        return function(*arguments)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _raise(error: OpfuseError, *_: Any) -> NoReturn:
    raise error.with_traceback(None)


class _Backend:
    """Compiles one Dynamo graph: AOTAutograd lowers it to ATen ops, which are then partitioned into programs."""

    def __init__(self, mode: str, options: Mapping[str, Any]) -> None:
        for kind, name, known in [("mode", mode, _MODES), *(("option", name, _OPTIONS) for name in options)]:
            if name not in known:
                raise OpfuseError(f"opfuse has no {kind} '{name}'{did_you_mean(str(name), known)}")
        self._options: dict[str, Any] = {**_MODES[mode], **options}
        self._reported: set[str] = set()
        self._state: set[int] = set()  # the positions of the inputs to freeze
        self._saved_calls: list[SavedCall] | None = None  # under aot_compile

    def compile(self, graph: GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
        results = [node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes]
        streams, needs_gradients = StreamOps(graph), any(getattr(x, "grad_fn", None) is not None for x in results)
        if _is_ahead_of_time():
            return self._compile_to_save(graph, examples, needs_gradients)
        self._state = model_state(graph, examples) if self._options.get("freeze") else set()
        if needs_gradients:
            return streams.runnable(self._skip_training_graph(graph))

        def lower(module: GraphModule, given: Sequence[Any], rewrite: Callable[[GraphModule], GraphModule]) -> Any:
            unwrapped, has_modes = [], torch.is_grad_enabled() or torch._C._is_any_autocast_enabled()

            def compiler(rewrite: Callable[[GraphModule], GraphModule], inner: GraphModule, _: Any) -> Any:
                is_direct = not streams and not has_modes and needs_no_wrapper(inner, given)
                rewritten = rewrite(streams.restore(inner))
                run = forward_of(rewritten) if is_direct else streams.runnable(rewritten)
                unwrapped.extend([run] * is_direct)
                return _boxed(run)

            wrapped = _trace(module, given, partial(compiler, rewrite), partial(compiler, self._skip_training_graph))
            return unwrapped[0] if unwrapped else wrapped

        streams.hide()
        if streams:
            run = lower(graph, examples, self._compile_inference_graph)
        else:
            run = lower_by_layers(graph, examples, lower, self._compile_inference_graph)
        return guarding_weights(graph, examples, run)

    def _compile_to_save(self, graph: GraphModule, examples: Sequence[Any], is_training: bool) -> Callable[..., Any]:
        """Compiles for torch's aot_compile. The weights stay arguments, since torch saves none."""
        from opfuse.frontends.torch import ahead_of_time  # it imports Inductor

        def compiler(inner: GraphModule, _: Any) -> Callable[..., Any]:
            self._saved_calls = []
            return ahead_of_time.SavedGraph(self._compile_inference_graph(inner), self._saved_calls)

        if is_training:
            raise OpfuseError("opfuse cannot save a graph that needs gradients: call aot_compile under torch.no_grad()")
        check_every_guard()
        with ahead_of_time.missing_torchs_cache():
            saved: Callable[..., Any] = ahead_of_time.serializable(_trace(graph, examples, compiler, compiler))
        return saved

    def _skip_training_graph(self, graph: GraphModule) -> GraphModule:
        place = next(filter(None, map(source_location, graph.graph.nodes)), None)
        self._report_fallback("a graph that needs gradients", "call the model under torch.no_grad()", place)
        return graph

    @collector_paused()
    def _compile_inference_graph(self, graph: GraphModule) -> GraphModule:
        spell_out_flex_attention(graph)
        with unset_fake_temporarily():
            compile = partial(self._compile_part, frozen_inputs(graph, self._state), _guarded_inputs(graph))
            return partition(graph, compile, self._report_fallback)

    def _report_fallback(self, what: str, reason: str, place: Location | None) -> None:
        """Warns once that an op or a graph stays in torch, or raises if the option `strict` is set."""
        reason = reason and f": {reason}"
        if self._options.get("strict"):
            raise OpfuseError(f"opfuse cannot compile {what}{reason}", place)
        self._warn_once(what, f"opfuse leaves {what} in torch{reason}", place)

    def _report_slow_path(self, remark: Diagnostic) -> None:
        """Warns once of a kernel that is not tuned. `strict` does not apply, since the op was compiled."""
        self._warn_once(remark.message, f"opfuse is slow here: {remark.message}", remark.place)

    def _warn_once(self, subject: str, message: str, place: Location | None) -> None:
        """Warns at the line of the model, unless this graph has had a warning on the subject."""
        if subject not in self._reported:
            self._reported.add(subject)
            file, line = (place.file, place.line) if place else ("<model>", 0)
            warnings.warn_explicit(message, UserWarning, file, line, registry=_shown_warnings)

    def _compile_part(self, frozen: set[str], guarded: set[str], part: Part) -> Callable[..., Sequence[Any]]:
        """Compiles one of the graph's programs, and returns a function that runs it and returns a tuple."""
        library = torch.backends.cudnn.conv if part.is_convolution else torch.backends.cuda.matmul
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("%s", bytecode.decode(part.module))
        tf32 = self._options.get("tf32", part.device.type == "cuda" and library.fp32_precision == "tf32")
        build = partial(self._build_program, part, tf32)
        program = build({}) if frozen.isdisjoint(part.names) else FrozenProgram(build, part.names, frozen)
        positions = [number for number, name in enumerate(part.names) if name in guarded]
        if self._saved_calls is not None and isinstance(program, Program):
            self._saved_calls.append(SavedCall.of(program, part.device, positions))
        return calling(program, part.device, positions)

    def _build_program(self, part: Part, tf32: bool, constants: Mapping[str, Any]) -> Program:
        options, on_gpu = self._options, part.device.type == "cuda"
        with on_device(part.device):
            program = compile(
                part.module,  # type: ignore[arg-type]
                target=_target_for(options.get("target", "cuda"), on_gpu),
                pipeline=pipeline_for(options.get("rules", ()), options.get("remarks")),
                tf32=tf32,
                autotune=options.get("autotune", False),
                graph=options.get("graph", False),
                constants=constants,
            )
            if "graph" not in options:
                program._executable.use_graphs_if_launch_bound()
            program._executable.start_building()  # while Dynamo builds its guards
        program._slow_path_listeners.append(self._report_slow_path)
        if _log.isEnabledFor(logging.INFO):  # a program from the cache would otherwise never decode its module
            kernels = Counter(op.name for op in program.module.walk() if isinstance(op, kernel.KernelOp))
            listed = ", ".join(f"{count} {name}" for name, count in kernels.items())
            _log.info("compiled for %s: %s", program.target, listed)
        return program
