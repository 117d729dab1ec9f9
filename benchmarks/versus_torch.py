"""Times a Python function under opfuse, eager torch and default torch.compile, after checking its result.

Compiling takes far longer than timing, so a pool of processes compiles all the cases first. Then each process times
its own, one process at a time, on a card that is otherwise idle.
"""

import linecache
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.measure import input_sets, race
from opfuse.frontends.torch.backend import backend

SPEED = "speed over the peer"  # the peer is the faster of eager torch and torch.compile
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_REPLAYS = 9
_WHOLE = {"dynamic": False, "fullgraph": True}  # so that Dynamo raises rather than run a case eagerly


@dataclass(frozen=True)
class Operand:
    """A tensor to generate. Floats are normal, and integers lie in range(bound)."""

    shape: tuple[int, ...]
    dtype: torch.dtype = torch.bfloat16
    order: tuple[int, ...] | None = None  # the axes from outermost to innermost in memory, if not row-major
    margin: int = 0  # elements sliced off the start of each row of a larger tensor
    bound: int = 100
    is_distinct: bool = False  # for indices: none repeats along the last axis
    scale: float = 1.0

    def make(self, device: str = "cuda") -> torch.Tensor:
        order = self.order or tuple(range(len(self.shape)))
        sizes = [self.shape[axis] + self.margin * (axis == order[-1]) for axis in order]
        if self.is_distinct:
            stored = torch.rand(*sizes[:-1], self.bound, device=device).argsort()[..., : sizes[-1]].contiguous()
        elif self.dtype.is_floating_point:
            stored = torch.randn(sizes, device=device) * self.scale
        else:
            stored = torch.randint(2 if self.dtype is torch.bool else self.bound, sizes, device=device)
        stored = stored.to(self.dtype)
        return (stored[..., self.margin :] if self.margin else stored).permute(sorted(order, key=order.__getitem__))

    def __str__(self) -> str:
        order = f" in order {''.join(map(str, self.order))}" if self.order else ""
        kind = str(self.dtype).removeprefix("torch.")
        return f"{'x'.join(map(str, self.shape))} {kind}{order}{f' after {self.margin}' if self.margin else ''}".strip()


@dataclass(frozen=True)
class Case:
    """Python statements that leave their result in `x`, and the operands that they read, by name."""

    code: str
    operands: dict[str, Operand]

    def function(self) -> Callable[..., Any]:
        scope: dict[str, Any] = {"torch": torch, "F": torch.nn.functional}
        lines = [f"def case({', '.join(self.operands)}):\n", f"    {self.code}\n", "    return x\n"]
        linecache.cache[self.code] = (0, None, lines, self.code)  # Dynamo shares one frame among sourceless functions
        exec(compile("".join(lines), self.code, "exec"), scope)
        return scope["case"]

    def inputs(self, device: str = "cuda") -> list[torch.Tensor]:
        return [operand.make(device) for operand in self.operands.values()]

    def __str__(self) -> str:
        return f"`{self.code}` with {', '.join(f'{name}: {operand}' for name, operand in self.operands.items())}"


def _error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """Returns the relative error of floats, or the share of wrong integers, since rounding may tip a comparison."""
    if not result.dtype.is_floating_point:
        return (result != reference).float().mean().item()
    result, reference = (each.double().nan_to_num(0, 0, 0) for each in (result, reference))
    return ((result - reference).norm() / reference.norm().clamp(min=1e-300)).item()


def _check(compiled: Callable[..., Any], function: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> None:
    """Raises unless each result is close to eager torch's, or about as close as eager's is to the result in f64."""
    results, references = tree_leaves(compiled(*inputs)), tree_leaves(function(*inputs))
    tolerance = max(_TOLERANCES.get(each.dtype, 0) for each in (*inputs, *results))
    for number, (result, reference) in enumerate(zip(results, references, strict=True)):
        if _error(result, reference) > tolerance:
            exact = tree_leaves(function(*(each.double() if each.is_floating_point() else each for each in inputs)))
            if _error(result, exact[number]) > max(tolerance, 2 * _error(reference, exact[number])):
                raise AssertionError("wrong result")


def _compile(case: Case, with_inductor: bool) -> dict[str, Callable[..., Any]]:
    inputs, eager = case.inputs(), case.function()
    contenders = {"opfuse": torch.compile(case.function(), backend=backend, **_WHOLE), "eager": eager}
    _check(contenders["opfuse"], eager, inputs)
    if with_inductor:
        with suppress(RuntimeError):  # where the default back end fails, eager torch is the only peer
            (peer := torch.compile(case.function(), **_WHOLE))(*inputs)
            contenders["torch.compile"] = peer
    return contenders


def _time(case: Case, contenders: dict[str, Callable[..., Any]]) -> dict[str, object]:
    times = race(contenders, input_sets(case.inputs, most=16), _REPLAYS)
    return {**times, SPEED: min(time for name, time in times.items() if name != "opfuse") / times["opfuse"]}


@torch.no_grad()
def _work(cases: Sequence[Case], with_inductor: bool, all_compiled: Any, card: Any) -> list[dict[str, object]]:
    """Returns a row for each case. One that fails gets a speed of 0, and its error as a note.

    If eager torch fails, the case has no reference, and its row is empty.
    """
    rows: list[dict[str, object]] = [{SPEED: 0.0, "note": ""} for _ in cases]
    compiled = []
    for case, row in zip(cases, rows, strict=True):
        try:
            case.function()(*case.inputs())
        except RuntimeError as error:
            warnings.warn(f"left out {case}, since eager torch fails: {error}", stacklevel=1)
            row.clear()
            continue
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                compiled.append((case, row, _compile(case, with_inductor)))
            row["note"] = "; ".join(str(each.message) for each in caught if str(each.message).startswith("opfuse"))
            torch.cuda.empty_cache()
        except Exception as error:
            row["note"] = f"{type(error).__name__}: {error}".partition("\n")[0]
    all_compiled.wait()
    with card:
        for case, row, contenders in compiled:
            try:
                row |= _time(case, contenders)
                torch.cuda.empty_cache()
            except Exception as error:
                row["note"] = f"{type(error).__name__}: {error}".partition("\n")[0]
    return rows


def time_cases(cases: dict[str, Case], with_inductor: bool = True, processes: int = 0) -> list[dict[str, object]]:
    """Returns a table's row for each named case that eager torch can run, in order."""
    processes, context = min(processes or os.cpu_count() or 1, len(cases)), get_context("spawn")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the pool has the cores
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        shared = (with_inductor, manager.Barrier(processes), manager.Lock())
        shares = [pool.submit(_work, list(cases.values())[first::processes], *shared) for first in range(processes)]
        rows = [shares[number % processes].result()[number // processes] for number in range(len(cases))]
    columns = ("opfuse", "eager", "torch.compile", SPEED, "note")
    named = zip(cases, rows, strict=True)
    return [{"case": name, **{key: row.get(key, "") for key in columns}} for name, row in named if row]


def summary(rows: Sequence[dict[str, object]]) -> list[dict[str, object]]:
    """Returns rows with the geometric mean and the worst of the speeds."""
    speeds = torch.tensor([row[SPEED] for row in rows], dtype=torch.float64)
    figures = {"geometric mean": speeds.log().mean().exp(), "worst": speeds.min()}
    return [dict.fromkeys(rows[0], "") | {"case": name, SPEED: figure.item()} for name, figure in figures.items()]
