"""Measures how compile time and memory grow with a program's size. It needs no GPU: python -m benchmarks.scale"""

import json
import resource
import subprocess
import sys
import time

import opfuse

SIZES = (1_000, 3_000, 10_000, 30_000)
_REPEATS = 3
_MATRIX, _ROW = "tensor<?x64xf16>", "tensor<64xf16>"


def chain(ops: int) -> str:
    """Returns a program of `ops` ops, in layers of matmul, bias, relu and residual."""
    lines = [f"func.func @main(%x0: {_MATRIX}, %w: tensor<64x64xf16>, %bias: {_ROW}) -> {_MATRIX} {{"]
    for i in range(ops // 4):
        lines += [
            f"  %a{i} = opf.matmul %x{i}, %w : ({_MATRIX}, tensor<64x64xf16>) -> {_MATRIX}",
            f"  %b{i} = opf.add %a{i}, %bias : ({_MATRIX}, {_ROW}) -> {_MATRIX}",
            f"  %c{i} = opf.relu %b{i} : ({_MATRIX}) -> {_MATRIX}",
            f"  %x{i + 1} = opf.add %c{i}, %x{i} : ({_MATRIX}, {_MATRIX}) -> {_MATRIX}",
        ]
    return "\n".join([*lines, f"  return %x{ops // 4} : {_MATRIX}", "}"])


def _measure(ops: int) -> list[float]:
    """Returns the seconds taken to parse, fuse and print a chain of `ops` ops, and the growth of peak memory in MiB."""
    pipeline = opfuse.Pipeline("to-kernels")
    pipeline.run(opfuse.parse(chain(4)))  # loads the rules
    text, resident = chain(ops), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    marks = [time.perf_counter()]
    module = opfuse.parse(text)
    marks.append(time.perf_counter())
    pipeline.run(module)
    marks.append(time.perf_counter())
    printed = str(module)
    marks.append(time.perf_counter())
    assert printed.count("kernel.gemm") == ops // 4 and "kernel.map" not in printed
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident) / 1024  # Linux counts in KiB
    return [*(marks[step + 1] - marks[step] for step in range(3)), grown]


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(_measure(int(sys.argv[1]))))
    else:
        print("| ops | parse and verify, s | `to-kernels`, s | print, s | peak memory added, MiB |", flush=True)
        print("|--:|--:|--:|--:|--:|", flush=True)
        for size in SIZES:  # each run is a new process, since a process's peak memory cannot be reset
            command = [sys.executable, "-m", "benchmarks.scale", str(size)]
            runs = [json.loads(subprocess.check_output(command)) for _ in range(_REPEATS)]
            *seconds, grown = map(min, zip(*runs, strict=True))
            print(f"| {size:,} | {' | '.join(f'{each:.2f}' for each in seconds)} | {grown:.0f} |", flush=True)
