"""Times a decoder layer's projections, with the work after them in their epilogues and in kernels of its own.

The QKV product is followed by a norm on each head of Q and K if the model has one, rope, and the append to a static
cache. The gate-and-up product is followed by SwiGLU. Each has one fused weight, which slices cut. cuBLAS runs it bare.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from xdsl.ir import SSAValue

import opfuse
from benchmarks.measure import Inputs, check, input_sets, normal, race
from opfuse import build

_SKIPPED = "slice_weight,norm_in_epilogue,rotate_half_in_epilogue,grow_transposed_heads,append_in_epilogue"
UNFUSED = f"canonicalize,cse,fuse-gemm{{skip={_SKIPPED}}},fuse-elementwise,canonicalize,cse,dce,fuse-elementwise"


class Model(NamedTuple):
    hidden: int
    heads: tuple[int, int]  # of Q, and of K and V
    head: int
    has_norm: bool
    turned: int  # the features of a head that rope turns


MODELS = {
    "Llama-3-8B": Model(4096, (32, 8), 128, False, 128),
    "Qwen3-8B": Model(4096, (32, 8), 128, True, 128),
    "Qwen3-0.6B": Model(1024, (16, 8), 128, True, 128),
    "Gemma3-4B": Model(2560, (8, 4), 256, True, 256),
    "Phi-3-mini": Model(3072, (32, 32), 96, False, 96),
    "Phi-4-mini": Model(3072, (24, 8), 128, False, 96),
}
CASES = [  # the model, its rows and the target
    *(("Qwen3-8B", rows, "sm_90a") for rows in (1, 64, 300, 2048)),
    *((name, 2048, "sm_90a") for name in ("Llama-3-8B", "Qwen3-0.6B", "Phi-3-mini", "Phi-4-mini")),
    ("Gemma3-4B", 8192, "sm_90a"),
    ("Phi-3-mini", 300, "sm_90a"),
    *(("Qwen3-8B", rows, "sm_80") for rows in (1, 2048)),
    ("Phi-3-mini", 2048, "sm_80"),
]


def _rope(x: SSAValue, cos: SSAValue, sin: SSAValue, model: Model) -> SSAValue:
    half, front = model.turned // 2, build.slice(x, axis=-1, stop=model.turned)
    low, high = build.slice(front, axis=-1, stop=half), build.slice(front, axis=-1, start=half)
    turned = build.add(build.mul(front, cos), build.mul(build.concat(build.neg(high), low, axis=-1), sin))
    return build.concat(turned, build.slice(x, axis=-1, start=model.turned), axis=-1)


def qkv(model: Model, rows: int) -> dict[str, str]:
    """Returns the shapes of `qkv_module`'s arguments."""
    (queries, keys), head = model.heads, model.head
    shapes = {"x": (rows, model.hidden), "w": ((queries + 2 * keys) * head, model.hidden), "gain": (head,)}
    shapes |= dict.fromkeys(["cos", "sin"], (rows, 1, model.turned))
    shapes |= dict.fromkeys(["keys", "values"], (keys, rows + 64, head))
    return {name: "x".join(map(str, shape)) for name, shape in shapes.items()}


def qkv_module(model: Model, rows: int) -> object:
    def body(
        x: SSAValue, w: SSAValue, gain: SSAValue, cos: SSAValue, sin: SSAValue, **cache: SSAValue
    ) -> list[SSAValue]:
        product, start, parts = build.matmul(x, build.transpose(w, perm=[1, 0])), 0, []
        for count in (*model.heads, model.heads[1]):
            columns = build.slice(product, axis=1, start=start, stop=(start := start + count * model.head))
            parts.append(build.reshape(columns, [rows, count, model.head]))
        q, k = (_rope(build.rms_norm(y, gain, eps=1e-6) if model.has_norm else y, cos, sin, model) for y in parts[:2])
        appended = zip((cache["keys"], cache["values"]), (k, parts[2]), strict=True)
        return [q, *(build.put(to, cache["at"], build.transpose(y, perm=[1, 0, 2]), axis=1) for to, y in appended)]

    types = {name: f"tensor<{shape}xbf16>" for name, shape in qkv(model, rows).items()}
    types |= {name: f"{types[name]} {{opf.donate}}" for name in ("keys", "values")}
    return build.module(body, **types, at=f"tensor<{rows}xi64>")


def qkv_inputs(model: Model, rows: int) -> Inputs:
    x, w, *others = (normal(*map(int, shape.split("x"))) for shape in qkv(model, rows).values())
    return x, w * model.hidden**-0.5, *others, torch.arange(rows, device="cuda") + 3


def gated_module(hidden: int, inner: int, rows: int) -> object:
    def body(x: SSAValue, w: SSAValue) -> list[SSAValue]:
        product = build.matmul(x, build.transpose(w, perm=[1, 0]))
        gate, up = build.slice(product, axis=1, stop=inner), build.slice(product, axis=1, start=inner)
        return [build.mul(build.silu(gate), up)]

    return build.module(body, x=f"tensor<{rows}x{hidden}xbf16>", w=f"tensor<{2 * inner}x{hidden}xbf16>")


def contenders(module: object, sets: list[Inputs], target: str) -> dict[str, object]:
    """Returns the two programs, after checking that they agree, and the bare product."""
    fused, unfused = (opfuse.compile(module, target=target, pipeline=each) for each in ("to-kernels", UNFUSED))
    results = [program(*(each.clone() for each in sets[0])) for program in (fused, unfused)]
    for result, reference in zip(*(each if isinstance(each, tuple) else [each] for each in results), strict=True):
        check(result, reference.float(), 1e-2)
    return {"fused": fused, "unfused": unfused, "bare cuBLAS": lambda x, w, *_: x @ w.T}


def _row(case: str, module: object, sets: list[Inputs], target: str) -> dict[str, object]:
    times = race(contenders(module, sets, target), sets)
    return {"case": case, "target": target, **times, "speed over unfused": times["unfused"] / times["fused"]}


def rows() -> Iterator[dict[str, object]]:
    for name, count, target in CASES:
        sets = input_sets(partial(qkv_inputs, MODELS[name], count))
        yield _row(f"{name} QKV, {count} rows", qkv_module(MODELS[name], count), sets, target)
    sets = input_sets(lambda: (normal(2048, 3072), normal(16384, 3072, scale=0.02)))
    yield _row("Phi-3-mini gate and up, 2048 rows", gated_module(3072, 8192, 2048), sets, "sm_90a")
