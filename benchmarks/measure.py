"""Times GPU work for all the benchmarks.

Calls cycle through several input sets, so that the inputs are not in L2. They are captured in a CUDA graph, which
leaves out the host's time. The contenders' graphs are replayed alternately, so all see the same clock speeds.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

Inputs = Sequence[torch.Tensor]
Contender = Callable[..., torch.Tensor]

_ROTATED_BYTES = 256 << 20  # several times the L2 cache
_REPLAYS = 21


def input_sets(make: Callable[[], Inputs], most: int = 64) -> list[Inputs]:
    """Returns from 2 to `most` sets of inputs from `make`: as many as it takes to overflow the L2 cache."""
    first = make()
    count = -(-_ROTATED_BYTES // sum(tensor.nbytes for tensor in first))
    return [first, *(make() for _ in range(min(max(count, 2), most) - 1))]


@cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(contender: Contender, sets: Sequence[Inputs]) -> tuple[torch.cuda.CUDAGraph, int]:
    """Returns a CUDA graph that calls `contender` at least 8 times, cycling through `sets`, and the number of calls.

    The results of a cycle stay alive until it ends, so each set writes to its own memory, which is not in L2 either.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(_capturing_stream()):
        contender(*sets[0])
    cycles = -(-8 // len(sets))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capturing_stream()):
        graph.capture_begin()
        for _ in range(cycles):
            results = [contender(*inputs) for inputs in sets]
            del results
        graph.capture_end()
    return graph, cycles * len(sets)


def race(contenders: Mapping[str, Contender], sets: Sequence[Inputs], replays: int = _REPLAYS) -> dict[str, float]:
    """Returns each contender's median time for one call, in microseconds.

    Each round starts with another contender, since the card throttles as it heats and would favour the first.
    """
    graphs = [(name, *capture(contender, sets)) for name, contender in contenders.items()]
    torch.cuda.synchronize()
    time.sleep(0.1)
    marks = []
    for round_ in range(replays):
        first = round_ % len(graphs)
        for name, graph, calls in graphs[first:] + graphs[:first]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            marks.append((name, start, end, calls))
    torch.cuda.synchronize()
    return {
        name: statistics.median(
            start.elapsed_time(end) * 1e3 / calls for timed, start, end, calls in marks if timed == name
        )
        for name in contenders
    }


def check(result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> None:
    """Raises if the relative error exceeds `tolerance`, so that no time is reported for a wrong result."""
    error = ((result.to(reference.dtype) - reference).norm() / reference.norm()).item()
    if not error <= tolerance:
        raise AssertionError(f"relative error {error:.2g}, over {tolerance:g}")


def normal(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return (torch.randn(*shape, device="cuda") * scale).to(dtype)
