"""Times transformers' own `generate` loop over our back end, and how long a process takes to its first result.

Each figure comes from a new process. The model and the request are those of `generation`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import opfuse
from benchmarks.generation import (
    NEW_TOKENS,
    PEER,
    PROMPT,
    build,
    check,
    import_seconds,
    in_new_process,
    qwen,
    request,
    seconds,
)
from opfuse.frontends.torch import backend

WAYS = ("torch.compile", "compile_config", "model.forward, static cache", "model.forward, growing cache")

# It runs with no torch. The weights are made on the device, so their transfer is not timed.
_LOAD = """
import json, sys, time, cupy, ml_dtypes
arguments = [cupy.zeros(shape, dtype) for shape, dtype in json.loads(sys.argv[2])]
cupy.cuda.Device().synchronize()
start = time.perf_counter()
import opfuse
load = opfuse.load_program
imported = time.perf_counter()
load(sys.argv[1])(*arguments)
cupy.cuda.Device().synchronize()
assert "torch" not in sys.modules
print(imported - start, time.perf_counter() - imported)
"""


def _generate(way: str) -> tuple[Any, dict[str, Any], Callable[..., Any]]:
    """Returns the model, the request, and a function that runs it. torch's own start-up is over by then."""
    from transformers import CompileConfig

    model, given = build(qwen), request()
    model.generate(**given | {"max_new_tokens": 2, "min_new_tokens": 2})
    if way.startswith("model.forward"):
        model.forward = torch.compile(model.forward, backend="opfuse")
    settings = {
        "torch.compile": PEER,
        "compile_config": PEER | {"compile_config": CompileConfig(backend="opfuse")},
        "model.forward, static cache": PEER | {"disable_compile": True},
    }
    return model, given, partial(model.generate, **given, **settings.get(way, {}))


def _loop(way: str) -> tuple[float, float, float]:
    """Returns the first call's seconds, the tokens a second of a warm one, and those of one with new lengths."""
    model, given, generate = _generate(way)
    first, speed = seconds(generate), NEW_TOKENS / min(seconds(generate) for _ in range(5))
    sequences, fresh = generate(), speed
    if "growing" in way:
        longer = given["input_ids"].repeat(1, 4)
        generate(input_ids=longer, attention_mask=torch.ones_like(longer), max_new_tokens=2, min_new_tokens=2)
        fresh = NEW_TOKENS / seconds(partial(generate, input_ids=longer, attention_mask=torch.ones_like(longer)))
    vars(model).pop("forward", None)
    check(model, given, sequences)
    return first, speed, fresh


def loop_rows() -> Iterator[dict[str, object]]:
    peer = None
    for way in WAYS:
        with tempfile.TemporaryDirectory() as folder:
            first, speed, fresh = own = in_new_process(folder, _loop, way)
        peer, first = peer or own, first + (import_seconds() if peer else 0)
        yield {
            "way": way,
            "tokens/s": speed,
            "speed over torch.compile": speed / peer[1],
            "the same at new lengths, speed over torch.compile": fresh / peer[1],
            "first call, s": first,
            "its time over torch.compile's": first / peer[0],
        }


def _in_back_end() -> float:
    """Returns the seconds inside our back end up to the first token's result, without torch's tracing."""
    (*_, generate), spent = _generate("compile_config"), []

    def time_first_call(holder: Any, name: str) -> None:
        def timed(*arguments: Any) -> Any:
            setattr(holder, name, original)
            start, result = time.perf_counter(), original(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        original = getattr(holder, name)
        setattr(holder, name, timed)

    time_first_call(backend, "decompositions")
    time_first_call(backend._Backend, "_compile_inference_graph")
    time_first_call(opfuse.Program, "__call__")
    generate()
    assert len(spent) == 3
    return sum(spent)


def _save(path: Path) -> tuple[float, str]:
    """Saves the model for any batch of prompts. Returns the seconds that it took, and the arguments of one call."""
    model, tokens = build(qwen), request(2)["input_ids"]
    shapes = {"tokens": {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}}

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return self.model(tokens, use_cache=False, logits_to_keep=1).logits

    module, weights = opfuse.from_torch(Logits(), (tokens,), dynamic_shapes=shapes)
    taken = seconds(partial(opfuse.compile(module, target="cuda").save, path))
    listed = [(tuple(each.shape), str(each.dtype).removeprefix("torch.")) for each in weights.values()]
    return taken, json.dumps([((3, PROMPT + 7), "int64"), *listed])


def start_rows() -> Iterator[dict[str, object]]:
    with tempfile.TemporaryDirectory() as folder:
        for case in ("torch.compile, empty cache", "torch.compile, a second process"):
            imported, inside = import_seconds(), in_new_process(folder, _in_back_end)
            yield {"case": case, "ms to import opfuse": imported * 1e3, "ms inside it": inside * 1e3}
        saving, shapes = in_new_process(folder, _save, path := Path(folder) / "model.opfuse")
        yield {"case": "save", "ms to import opfuse": "", "ms inside it": saving * 1e3}
        environment = os.environ | {"OPFUSE_CACHE_DIR": str(empty := Path(folder) / "empty")}
        printed = subprocess.check_output([sys.executable, "-c", _LOAD, path, shapes], env=environment)
        assert not empty.exists(), "the loaded program compiled something"
        imported, inside = map(float, printed.split())
        yield {"case": "load_program, to a result", "ms to import opfuse": imported * 1e3, "ms inside it": inside * 1e3}
