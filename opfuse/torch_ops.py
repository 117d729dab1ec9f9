"""Defines `torch.ops.opfuse.attention`, `varlen_attention`, `paged_attention` and `sample`.

Each has the operands and attributes of the `opf` op of its name. In eager mode it runs as a program of one op. The
back end translates it to that op instead, so that it fuses with its neighbours.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from opfuse import build
from opfuse.dialects.values import tensor_type
from opfuse.program import Program, compile
from opfuse.support.elements import ELEMENTS
from opfuse.support.errors import OpfuseError

_ELEMENTS = {getattr(torch, each.dtype_name): each for each in ELEMENTS}
_OPTIONS = (
    "Tensor? mask=None, Tensor? sinks=None, *, float? scale=None, float? softcap=None, str? causal=None, "
    "int? window=None, float? rope_theta=None"
)
_OPERANDS = {
    "attention": ("q", "k", "v", "mask", "sinks"),
    "varlen_attention": ("q", "k", "v", "q_starts", "k_starts", "parents", "mask", "sinks"),
    "paged_attention": ("q", "k", "v", "q_starts", "page_table", "kv_lens", "parents", "mask", "sinks"),
    "sample": ("logits", "u", "temperature", "top_k", "top_p"),
}


def _static_shape(name: str, x: Tensor) -> tuple[int | None, ...]:
    """Returns the sizes that a program is compiled for: the heads, and the axes along which a mask broadcasts."""
    if name in ("q", "k", "v"):
        return (*[None] * (x.ndim - 2), *x.shape[-2:])
    return tuple(1 if name == "mask" and size == 1 else None for size in x.shape)


@lru_cache(maxsize=256)
def _program(op: str, device: torch.device, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Program:
    for name, dtype, _ in operands:
        if dtype not in _ELEMENTS:
            raise OpfuseError(f"'{name}' of opfuse.{op} has {dtype} elements, which opfuse lacks")
    types = {name: tensor_type(shape, _ELEMENTS[dtype]) for name, dtype, shape in operands}
    module = build.module(lambda **values: getattr(build, op)(**values, **dict(options)), **types)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return compile(module, target="cuda" if device.type == "cuda" else "cpu")


def _run(op: str, operands: Mapping[str, Tensor], options: Mapping[str, Any]) -> Any:
    first, *_ = operands.values()
    for name, each in operands.items():
        if each.device != first.device:
            raise OpfuseError(f"expected '{name}' of opfuse.{op} to be on {first.device}, got {each.device}")
    keys = tuple((name, each.dtype, _static_shape(name, each)) for name, each in operands.items())
    return _program(op, first.device, keys, tuple(options.items()))(**operands)


def _define(op: str) -> None:
    def run(*operands: Tensor | None, **options: Any) -> Any:
        given = zip(_OPERANDS[op], operands, strict=False)
        return _run(op, {name: each.detach() for name, each in given if each is not None}, options)

    def fake(first: Tensor, *others: Any, **_: Any) -> Tensor:
        if op == "sample":
            return first.new_empty(first.shape[:1], dtype=torch.int32)
        return first.new_empty((*first.shape[:-1], others[1].shape[-1]))

    named = [name for name in _OPERANDS[op] if name not in ("mask", "sinks")]
    parameters = ["Tensor? parents=None" if name == "parents" else f"Tensor {name}" for name in named]
    schema = f"({', '.join(parameters if op == 'sample' else [*parameters, _OPTIONS])}) -> Tensor"
    torch.library.custom_op(f"opfuse::{op}", run, mutates_args=(), schema=schema).register_fake(fake)


for _op in _OPERANDS:
    _define(_op)
