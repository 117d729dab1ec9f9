"""Times the work on the host: compiling a model, and calling a program that is already compiled."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import opfuse
from benchmarks import gemm, layer
from benchmarks.measure import normal


def stacked(count: int) -> str:
    """Returns a program that applies the prefill layer `count` times in sequence."""
    text = (layer.EXAMPLES / "llama_prefill.mlir").read_text()
    parameters = text[text.index("@main(") + 6 : text.index(") -> !x {")]
    names, types = zip(*(each.strip().split(": ") for each in parameters.split(",")), strict=True)
    calls = (
        f"%x{number + 1} = func.call @layer(%x{number or ''}, {', '.join(names[1:])}) : ({', '.join(types)}) -> !x\n"
        for number in range(count)
    )
    main = f"func.func @main({parameters}) -> !x {{\n{''.join(calls)}return %x{count} : !x\n}}"
    return text.replace("func.func @main", "func.func private @layer") + main


def _first_call_seconds(layers: int) -> float:
    """Returns the time from the program's text to the end of its first call, without imports and CUDA's start-up."""
    import cupy
    from cuda.bindings import driver  # noqa: F401

    cupy.cuda.nvrtc.getVersion()
    text, inputs = (
        stacked(layers),
        [normal(2, layer.TOKENS, layer.WIDTH), layer.ints(range(layer.TOKENS)), *layer.weights()],
    )
    torch.cuda.synchronize()
    start = time.perf_counter()
    opfuse.compile(text)(*inputs)
    return time.perf_counter() - start


def _call_microseconds(call: Callable[[], object]) -> float:
    """Returns the median host time of one call, without waiting for its kernels."""

    def batch() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(20):
            call()
        return (time.perf_counter() - start) / 20 * 1e6

    return statistics.median(batch() for _ in range(501))


def compile_rows() -> Iterator[dict[str, object]]:
    """Yields compile times with an empty and a full kernel cache, each measured in a new process.

    NVRTC's own cache is turned off, since it would hide the cost of a cold compile.
    """
    for layers in (1, 32):
        with tempfile.TemporaryDirectory() as cache:
            command, environment = (
                [sys.executable, "-m", __name__, str(layers)],
                os.environ | {"OPFUSE_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
            )
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        yield {"layers": layers, "ms, empty cache": cold * 1e3, "ms, full cache": warm * 1e3}


def call_rows() -> Iterator[dict[str, object]]:
    product = gemm.layer_inputs(16, 256, 256)
    whole = [normal(1, 16, layer.WIDTH), layer.ints(range(16)), *layer.weights()]
    for case, text, inputs in (("one fused GEMM", gemm.layer_text(), product), ("one layer", stacked(1), whole)):
        programs = {"plain": opfuse.compile(text), "graph=True": opfuse.compile(text, graph=True)}
        yield {"a warm call to": case} | {
            name: _call_microseconds(partial(each, *inputs)) for name, each in programs.items()
        }
    yield {"a warm call to": "torch's bare product", "plain": _call_microseconds(partial(gemm.bare, *product))}


if __name__ == "__main__":
    print(_first_call_seconds(int(sys.argv[1])))
