"""Times one decode step of a language model on the GPU.

Over a static cache it is Hugging Face's forward. Over a paged one it is written here, and ends in an argmax.
The weights are random. "streaming" is a kernel that only moves as many bytes as the weights and the cached keys have.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from xdsl.ir import SSAValue

import opfuse
from benchmarks import generation
from benchmarks.measure import check, normal, race
from benchmarks.models import SPARE_SLOTS, llama
from opfuse import build
from opfuse.frontends.torch.backend import backend
from opfuse.text.module import Module

PAGE, THETA, EPS = 16, 5e5, 1e-6


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int

    def layer(self, pages: int) -> list[tuple[int, ...]]:
        """Returns the shapes of a layer's tensors: two pools, two norms, and the seven weights."""
        pool, q, kv = (pages, PAGE, self.kv_heads, self.head), self.heads * self.head, self.kv_heads * self.head
        attention = [(q, self.hidden), (kv, self.hidden), (kv, self.hidden), (self.hidden, q)]
        mlp = [(self.inner, self.hidden), (self.inner, self.hidden), (self.hidden, self.inner)]
        return [pool, pool, (self.hidden,), (self.hidden,), *attention, *mlp]


SHAPES = {
    "SmolLM2-135M": Shape(30, 576, 1536, 9, 3, 64, 49152),
    "Qwen2.5-0.5B": Shape(24, 896, 4864, 14, 2, 64, 151936),
    "Llama-3.2-1B": Shape(16, 2048, 8192, 32, 8, 64, 128256),
    "Llama-3.1-8B": Shape(32, 4096, 14336, 32, 8, 128, 128256),
}
STATIC_CASES = [("Qwen2.5-0.5B", generation.qwen, 64), ("Llama-3.2-1B", llama, 2048)]
PAGED_CASES = [  # model, batch, keys
    ("SmolLM2-135M", 1, 192),
    ("Qwen2.5-0.5B", 1, 192),
    ("Qwen2.5-0.5B", 16, 192),
    ("Llama-3.2-1B", 1, 2048),
    ("Llama-3.2-1B", 16, 512),
    ("Llama-3.1-8B", 1, 2048),
    ("Llama-3.1-8B", 16, 512),
]
_PER_LAYER, _INDICES = 11, 6


def _layers(tensors: Sequence[object]) -> Iterator[Sequence]:
    return (tensors[start : start + _PER_LAYER] for start in range(0, len(tensors), _PER_LAYER))


def arguments(shape: Shape, batch: int, keys: int) -> list[torch.Tensor]:
    """Returns the indices, the embedding, the last norm and each layer's tensors. The newest key is not yet cached."""
    width = -(-keys // PAGE)
    table = torch.randperm(batch * width, device="cuda").view(batch, width)
    lengths = torch.full((batch,), keys, device="cuda")
    slots = table[:, (keys - 1) // PAGE] * PAGE + (keys - 1) % PAGE
    tokens, starts = torch.randint(shape.vocabulary, (batch,), device="cuda"), torch.arange(batch + 1, device="cuda")
    shapes = [(shape.vocabulary, shape.hidden), (shape.hidden,), *shape.layer(batch * width) * shape.layers]
    tensors = [normal(*sizes, scale=sizes[1] ** -0.5 if len(sizes) == 2 else 1) for sizes in shapes]
    return [*(each.int() for each in (tokens, lengths - 1, slots, starts, table, lengths)), *tensors]


def step(shape: Shape, batch: int, keys: int) -> Module:
    """Returns the program, which gives the next tokens and the logits."""
    width = -(-keys // PAGE)

    def times(x: SSAValue, weight: SSAValue) -> SSAValue:
        return build.matmul(x, build.transpose(weight, perm=[1, 0]))

    def body(**named: SSAValue) -> tuple[SSAValue, SSAValue]:
        given = list(named.values())
        (tokens, positions, slots, *paging), (embedding, last_norm, *others) = given[:_INDICES], given[_INDICES:]

        def appended(pool: SSAValue, rows: SSAValue) -> SSAValue:
            flat = build.reshape(pool, [batch * width * PAGE, shape.kv_heads, shape.head])
            return build.reshape(build.put(flat, slots, rows, axis=0), shape.layer(batch * width)[0])

        x = build.take(embedding, tokens, axis=0)
        for k_pool, v_pool, first_norm, second_norm, wq, wk, wv, wo, gate, up, down in _layers(others):
            h = build.rms_norm(x, first_norm, eps=EPS)
            q = build.reshape(times(h, wq), [batch, shape.heads, shape.head])
            k, v = (build.reshape(times(h, w), [batch, shape.kv_heads, shape.head]) for w in (wk, wv))
            q, k = (build.rope(each, positions, theta=THETA) for each in (q, k))
            attended = build.paged_attention(q, appended(k_pool, k), appended(v_pool, v), *paging)
            x = build.add(x, times(build.reshape(attended, [batch, shape.heads * shape.head]), wo))
            h = build.rms_norm(x, second_norm, eps=EPS)
            x = build.add(x, times(build.mul(build.silu(times(h, gate)), times(h, up)), down))
        logits = times(build.rms_norm(x, last_norm, eps=EPS), embedding)
        return build.reduce(logits, kind="argmax", axes=[1]), logits

    indices = [(batch,)] * 3 + [(batch + 1,), (batch, width), (batch,)]
    shapes = [(shape.vocabulary, shape.hidden), (shape.hidden,), *shape.layer(batch * width) * shape.layers]
    types = [*(_type(sizes, "i32") for sizes in indices), *(_type(sizes, "bf16") for sizes in shapes)]
    return build.module(body, **{f"arg{number}": type for number, type in enumerate(types)})


def _type(sizes: Sequence[int], element: str) -> str:
    """Returns an argument's type. The pools are donated."""
    return f"tensor<{'x'.join(map(str, sizes))}x{element}>" + " {opf.donate}" * (len(sizes) == 4)


def reference(shape: Shape, given: Sequence[torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
    """Returns the logits, computed by torch in that type."""
    (tokens, positions, _, _, table, lengths), (embedding, last_norm, *others) = given[:_INDICES], given[_INDICES:]
    frequencies = THETA ** (-torch.arange(0, shape.head, 2, device="cuda", dtype=torch.float64) / shape.head)
    turns = torch.polar(torch.ones_like(frequencies), positions[:, None, None] * frequencies).to(torch.complex64)

    def rope(x: torch.Tensor) -> torch.Tensor:
        turned = torch.complex(*x.float().chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1).to(dtype)

    def with_cache(pool: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([pool[table].flatten(1, 2)[:, : int(lengths[0]) - 1], rows[:, None]], 1).transpose(1, 2)

    x = embedding[tokens].to(dtype)
    for layer in _layers(others):
        k_pool, v_pool, first_norm, second_norm, wq, wk, wv, wo, gate, up, down = (each.to(dtype) for each in layer)
        h = rms_norm(x, [shape.hidden], first_norm, EPS)
        q, k, v = (linear(h, w).unflatten(1, (-1, shape.head)) for w in (wq, wk, wv))
        k, v = with_cache(k_pool, rope(k)), with_cache(v_pool, v)
        x = x + linear(scaled_dot_product_attention(rope(q)[:, :, None], k, v, enable_gqa=True).flatten(1), wo)
        h = rms_norm(x, [shape.hidden], second_norm, EPS)
        x = x + linear(silu(linear(h, gate)) * linear(h, up), down)
    return linear(rms_norm(x, [shape.hidden], last_norm.to(dtype), EPS), embedding.to(dtype))


def _timed(case: str, call: Callable[[], torch.Tensor], moved: int) -> dict[str, object]:
    half = torch.zeros(moved // 8, device="cuda")
    times = race({"opfuse": call, "streaming": lambda: half + 1}, [()])
    return {"case": case, **times, "speed over streaming": times["streaming"] / times["opfuse"]}


def _paged_row(name: str, batch: int, keys: int) -> dict[str, object]:
    shape = SHAPES[name]
    given, program = arguments(shape, batch, keys), opfuse.compile(step(shape, batch, keys), target="sm_90a")
    exact, eager = (reference(shape, given, dtype) for dtype in (torch.float32, torch.bfloat16))
    check(program(*given)[1], exact, 2 * ((eager - exact).norm() / exact.norm()).item())
    case = f"{name}, paged, {batch} x {keys} keys"
    return _timed(case, lambda: program(*given)[0], sum(each.nbytes for each in given))


@torch.no_grad()
def _static_row(name: str, make: Callable[[], Any], keys: int) -> dict[str, object]:
    """Times Hugging Face's own forward over its static cache. Each timed step fills one more slot."""
    from transformers import StaticCache

    model = generation.build(make)
    tokens = torch.randint(30_000, (1, keys + 1), device="cuda")
    cache, token = StaticCache(config=model.config, max_cache_len=keys + SPARE_SLOTS), tokens[:, keys:].clone()
    model(tokens[:, :keys], past_key_values=cache, logits_to_keep=1)
    forward = torch.compile(model.forward, backend=backend, dynamic=False, options={"strict": True})
    check(forward(token, past_key_values=cache).logits, model(tokens, logits_to_keep=1).logits.float(), 5e-2)
    cached = sum(2 * layer.keys[:, :, :keys].nbytes for layer in cache.layers)
    moved = cached + sum(each.nbytes for each in model.parameters())
    return _timed(f"{name}, static cache, 1 x {keys} keys", lambda: forward(token, past_key_values=cache).logits, moved)


def rows() -> Iterator[dict[str, object]]:
    yield from (_static_row(*case) for case in STATIC_CASES)
    yield from (_paged_row(*case) for case in PAGED_CASES)
