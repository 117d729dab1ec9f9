"""Times a mixture-of-experts block whose weights are quantised, from the router to the residual."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from xdsl.ir import SSAValue

import opfuse
from benchmarks.experts import MIXTRAL, QWEN, Block
from benchmarks.measure import Contender, Inputs, check, normal, race
from benchmarks.quantised import FP8, GROUP, random_scales, random_words, spread, with_weights
from opfuse import build

GPT_OSS, DEEPSEEK = Block("gpt-oss-20b", 2880, 2880, 4, 32), Block("DeepSeek-V2-Lite", 2048, 1408, 6, 64)
CASES = [(QWEN, "fp8"), (QWEN, "mxfp4"), (GPT_OSS, "mxfp4"), (DEEPSEEK, "fp8"), (MIXTRAL, "fp8"), (MIXTRAL, "mxfp4")]
_FP4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)


@cache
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


def _expert_weight(format: str, n: int, k: int) -> Inputs:
    """Returns a random weight's codes and scales, and its values in bf16."""
    if format == "fp8":
        codes, scales = normal(n, k, dtype=FP8), random_scales(n // GROUP, k // GROUP) * 2
        return codes, scales, codes.bfloat16().mul_(spread(scales, codes))
    codes, scales = random_words(n, k // 2, dtype=torch.uint8), random_words(n, k // 32, dtype=torch.uint8) % 2 + 119
    values = torch.tensor(_FP4, device="cuda").bfloat16()[torch.stack([codes & 15, codes >> 4], -1).int()].view(n, k)
    return codes, scales, values.mul_(spread((scales.float() - 127).exp2(), values))


def block_rows(block: Block, format: str, counts: Sequence[int]) -> Iterator[dict[str, object]]:
    """Times a block with quantised weights, beside our own on the same weights in bf16."""

    def stacked(n: int, k: int) -> Inputs:
        weights = [_expert_weight(format, n, k) for _ in range(block.experts)]
        return [torch.stack(each) for each in zip(*weights, strict=True)]

    sizes = block.experts, block.hidden, block.inner, block.picks
    router = normal(block.hidden, block.experts, scale=block.hidden**-0.5)
    (*up, wide_up), (*down, wide_down) = stacked(2 * block.inner, block.hidden), stacked(block.hidden, block.inner)
    contenders = {
        "opfuse": partial(with_weights, _experts_program(format, *sizes), [router, *up, *down]),
        "in bf16": partial(with_weights, _experts_program("bf16", *sizes), [router, wide_up, wide_down]),
    }
    for tokens in counts:
        sets = [[normal(tokens, block.hidden)] for _ in range(8)]
        check(*(contender(*sets[0]).float() - sets[0][0] for contender in contenders.values()), 2e-2)
        times, case = race(contenders, sets, 9), f"{block.name}, {format}, {tokens} token{'s' * (tokens > 1)}"
        yield {"case": case, **times, "speed over bf16": times["in bf16"] / times["opfuse"]}


def expert_rows() -> Iterator[dict[str, object]]:
    for block, format in CASES:
        yield from block_rows(block, format, (1, 32, 256, 4096))
