"""Times a mixture-of-experts block whose weights are quantised, from the router to the residual."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from xdsl.ir import SSAValue

import opfuse
from benchmarks.experts import QWEN
from benchmarks.measure import Contender, Inputs, check, normal, race
from benchmarks.quantised import FP8, GROUP, random_scales, random_words, spread
from opfuse import build

_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)


def _experts_program(format: str, experts: int, hidden: int, inner: int, picks: int) -> Contender:
    """Returns examples/experts.mlir with each expert's weights as [out, in], in that format."""

    def types(n: int, k: int) -> list[str]:
        return {
            "bf16": [f"{n}x{k}xbf16"],
            "fp8": [f"{n}x{k}xf8E4M3FN", f"{n // GROUP}x{k // GROUP}xf32"],
            "mxfp4": [f"{n}x{k // 2}xui8", f"{n}x{k // 32}xui8"],
        }[format]

    def weight(codes: SSAValue, scales: SSAValue | None = None) -> SSAValue:
        if scales is not None and format == "fp8":
            codes = build.dequantize(codes, scales, block=[1, GROUP, GROUP], element="bf16")
        elif scales is not None:
            values = build.take(build.constant(_FP4, "bf16"), build.unpack(codes, bits=4, axis=2), axis=0)
            powers = build.take(build.constant(_E8M0, "f32"), scales, axis=0)
            codes = build.dequantize(values, powers, block=[1, 1, 32], element="bf16")
        return build.transpose(codes, perm=[0, 2, 1])

    def body(x: SSAValue, router: SSAValue, **stored: SSAValue) -> SSAValue:
        first, second = (weight(*(value for name, value in stored.items() if each in name)) for each in ("up", "down"))
        best, ids = build.topk(build.softmax(build.matmul(x, router, element="f32"), axis=1), k=picks)
        shares = build.div(best, build.reduce(best, kind="sum", axes=[1], keepdims=True))
        chosen, order = build.sort(build.reshape(ids, [-1]), axis=0)
        is_before = build.compare(chosen, build.iota([experts + 1, 1], axis=0), predicate="lt")
        offsets = build.reduce(build.cast(is_before, "i32"), kind="sum", axes=[1])
        rows = build.take(x, build.div(order, picks), axis=0)
        both = build.grouped_matmul(rows, first, offsets)
        gated = build.mul(build.silu(build.slice(both, axis=1, stop=inner)), build.slice(both, axis=1, start=inner))
        outputs = build.reshape(
            build.put(rows, order, build.grouped_matmul(gated, second, offsets), axis=0), [-1, picks, hidden]
        )
        weighted = build.mul(build.cast(outputs, "f32"), build.reshape(shares, [-1, picks, 1]))
        return build.add(x, build.cast(build.reduce(weighted, kind="sum", axes=[1]), "bf16"))

    stored = {"up": types(2 * inner, hidden), "down": types(hidden, inner)}
    given = {f"{name}{i}": f"tensor<{experts}x{each}>" for name in stored for i, each in enumerate(stored[name])}
    return opfuse.compile(
        build.module(body, x=f"tensor<?x{hidden}xbf16>", router=f"tensor<{hidden}x{experts}xbf16>", **given)
    )


def _expert_weights(format: str, experts: int, n: int, k: int) -> tuple[Inputs, torch.Tensor]:
    """Returns random weights as they are stored, and in bf16."""
    if format == "fp8":
        codes, scales = normal(experts * n, k, dtype=FP8), random_scales(experts * n // GROUP, k // GROUP) * 2
        wide = codes.bfloat16().mul_(spread(scales, codes))
    else:
        codes, scales = (
            random_words(experts * n, k // 2, dtype=torch.uint8),
            random_words(experts * n, k // 32, dtype=torch.uint8) % 2 + 119,
        )
        table, powers = torch.tensor(_FP4, device="cuda").bfloat16(), (scales.float() - 127).exp2().bfloat16()
        wide = torch.cat([table[torch.stack([some & 15, some >> 4], -1).int()] for some in codes.chunk(16)])
        wide = wide.view(-1, k // 32, 32).mul_(powers[..., None])
    return [each.unflatten(0, (experts, -1)) for each in (codes, scales)], wide.view(experts, n, k)


def expert_rows(counts: Sequence[int] = (1, 32, 256, 4096)) -> Iterator[dict[str, object]]:
    """Times a block of Qwen3-30B-A3B with quantised weights, beside our own on the same weights in bf16."""
    sizes = QWEN.experts, QWEN.hidden, QWEN.inner, QWEN.picks
    plain, router = _experts_program("bf16", *sizes), normal(QWEN.hidden, QWEN.experts, scale=QWEN.hidden**-0.5)
    for format in ("fp8", "mxfp4"):
        shapes = (2 * QWEN.inner, QWEN.hidden), (QWEN.hidden, QWEN.inner)
        (up, wide_up), (down, wide_down) = (_expert_weights(format, QWEN.experts, *shape) for shape in shapes)
        contenders = {
            "opfuse": partial(_with_weights, _experts_program(format, *sizes), [router, *up, *down]),
            "in bf16": partial(_with_weights, plain, [router, wide_up, wide_down]),
        }
        for tokens in counts:
            sets = [[normal(tokens, QWEN.hidden)] for _ in range(8)]
            check(*(contender(*sets[0]).float() - sets[0][0] for contender in contenders.values()), 2e-2)
            times = race(contenders, sets)
            yield {"case": f"{format}, {tokens} tokens", **times, "speed over bf16": times["in bf16"] / times["opfuse"]}


def _with_weights(program: Contender, weights: Inputs, x: torch.Tensor) -> torch.Tensor:
    return program(x, *weights)
