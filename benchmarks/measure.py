"""The method: rotate inputs past the L2 cache, capture the calls in a CUDA graph, and interleave the replays."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

Inputs = Sequence[torch.Tensor]
Contender = Callable[..., torch.Tensor]

_ROTATED_BYTES = 256 << 20  # several times the L2 cache
_REPLAYS = 21


def input_sets(make: Callable[[], Inputs]) -> list[Inputs]:
    first = make()
    count = -(-_ROTATED_BYTES // sum(tensor.nbytes for tensor in first))
    return [first, *(make() for _ in range(min(max(count, 2), 64) - 1))]


@cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(contender: Contender, sets: Sequence[Inputs]) -> tuple[torch.cuda.CUDAGraph, int]:
    """A graph of calls, and their number. Each set writes its own result, so results rotate too."""
    torch.cuda.synchronize()
    with torch.cuda.stream(_capturing_stream()):
        contender(*sets[0])
    rounds = -(-8 // len(sets))
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capturing_stream()):
        graph.capture_begin()
        for _ in range(rounds):
            results = [contender(*inputs) for inputs in sets]
            del results
        graph.capture_end()
    return graph, rounds * len(sets)


def race(contenders: Mapping[str, Contender], sets: Sequence[Inputs], replays: int = _REPLAYS) -> dict[str, float]:
    """The median microseconds of one call. The order turns each round, since the card throttles as it heats."""
    graphs = [(name, *capture(contender, sets)) for name, contender in contenders.items()]
    torch.cuda.synchronize()
    time.sleep(0.1)
    marks = []
    for turn in range(replays):
        for name, graph, calls in graphs[turn % len(graphs) :] + graphs[: turn % len(graphs)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            marks.append((name, start, end, calls))
    torch.cuda.synchronize()
    return {
        name: statistics.median(
            start.elapsed_time(end) * 1e3 / calls for own, start, end, calls in marks if own == name
        )
        for name in contenders
    }


def check(result: torch.Tensor, reference: torch.Tensor, tolerance: float) -> None:
    """A time counts only if the result is right."""
    error = ((result.to(reference.dtype) - reference).norm() / reference.norm()).item()
    if not error <= tolerance:
        raise AssertionError(f"relative error {error:.2g}, over {tolerance:g}")


def normal(*shape: int, scale: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return (torch.randn(*shape, device="cuda") * scale).to(dtype)
