"""Times quantised products. Ours add a bias and a residual, and the peers compute only the product.

Humming and DeepGEMM join in if `humming-kernels` and `sgl-deep-gemm` are installed.
"""

from collections.abc import Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
from xdsl.ir import SSAValue

import opfuse
from benchmarks.measure import Contender, Inputs, check, input_sets, normal, race
from opfuse import build

GROUP, FP8 = 128, torch.float8_e4m3fn
FP8_SHAPES = [(4096, 4096, 4096), (4096, 7168, 16384), (512, 4096, 4096), (64, 14336, 4096), (1, 14336, 4096)]
INT4_SHAPES = [(m, n, 4096) for n in (14336, 4096) for m in (1, 16, 64, 256, 4096)]
ROW_COUNTS = [1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096]
FORMATS = {  # the example, the arguments that are constants, and options
    **{name: (name, (), {}) for name in ("compressed_tensors", "gptq", "awq", "mxfp4", "nf4", "int8")},
    "awq, constant": ("awq", ("qweight", "qzeros", "scales"), {}),
    "compressed_tensors, target sm_80": ("compressed_tensors", (), {"target": "sm_80"}),
}
_EXAMPLES = Path(__file__).parent.parent / "examples" / "quantised"
_BF16 = {"bias": "tensor<?xbf16>", "residual": "tensor<?x?xbf16>"}


def _layer(a: SSAValue, w: SSAValue, bias: SSAValue, residual: SSAValue) -> SSAValue:
    return build.add(build.add(build.matmul(a, build.transpose(w, perm=[1, 0])), bias), residual)


@cache
def _fp8_program(has_blocks: bool) -> Contender:
    def body(a: SSAValue, a_scale: SSAValue, w: SSAValue, w_scale: SSAValue, **rest: SSAValue) -> SSAValue:
        a = build.dequantize(a, a_scale, block=[1, GROUP * has_blocks], element="bf16")
        w = build.dequantize(w, w_scale, block=[GROUP, GROUP] if has_blocks else [1, 0], element="bf16")
        return _layer(a, w, **rest)

    codes, scales = "tensor<?x?xf8E4M3FN>", "tensor<?x?xf32>" if has_blocks else "tensor<?x1xf32>"
    return opfuse.compile(build.module(body, a=codes, a_scale=scales, w=codes, w_scale=scales, **_BF16))


@cache
def _int4_program() -> Contender:
    def body(a: SSAValue, w: SSAValue, scale: SSAValue, **rest: SSAValue) -> SSAValue:
        return _layer(a, build.dequantize(build.unpack(w, bits=4, axis=1), scale, 8, block=[1, GROUP]), **rest)

    return opfuse.compile(
        build.module(body, a=_BF16["residual"], w="tensor<?x?xi32>", scale=_BF16["residual"], **_BF16)
    )


def random_scales(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return (torch.rand(*shape, device="cuda") * 0.01 + 0.005).to(dtype)


def random_words(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8, device="cuda").view(dtype)


def spread(scales: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    rows, columns = (size // count for size, count in zip(like.shape, scales.shape, strict=True))
    return scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)


def fp8_times(m: int, n: int, k: int, has_blocks: bool) -> dict[str, float]:
    def inputs() -> Inputs:
        groups = k // GROUP if has_blocks else 1
        a_scale = random_scales(groups, max(m, 4)).T[:m] * 100  # rows adjacent, as DeepGEMM needs
        w_scale = random_scales(n // GROUP if has_blocks else n, groups)
        return normal(m, k, dtype=FP8), a_scale, normal(n, k, dtype=FP8), w_scale, normal(n), normal(m, n)

    def scaled_mm(a: torch.Tensor, a_scale: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, *_: object) -> object:
        return torch._scaled_mm(a, w.T, a_scale.view(-1)[:, None], w_scale.T, out_dtype=torch.bfloat16)

    def deep_gemm(a: torch.Tensor, a_scale: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, *_: object) -> object:
        from deep_gemm import fp8_gemm_nt

        fp8_gemm_nt((a, a_scale), (w, w_scale), result := torch.empty(m, n, dtype=torch.bfloat16, device="cuda"))
        return result

    program, sets = _fp8_program(has_blocks), input_sets(inputs)
    a, a_scale, w, w_scale, bias, residual = sets[0]
    product = (a.float() * spread(a_scale, a)) @ (w.float() * spread(w_scale, w)).T
    check(program(*sets[0]), product + bias + residual, 4e-3)
    peers = {"peer": deep_gemm if has_blocks else scaled_mm} if not has_blocks or find_spec("deep_gemm") else {}
    return race({"opfuse": program, **peers}, sets)


def _row(case: str, times: dict[str, float], *peers: str) -> dict[str, object]:
    best = min((times[name] for name in peers if name in times), default=None)
    cells = {name: times.get(name, "") for name in ("opfuse", *peers)}
    return {"case": case, **cells, "speed over the peer": best / times["opfuse"] if best else ""}


def fp8_rows() -> Iterator[dict[str, object]]:
    """The peer is torch's `_scaled_mm` with promoted sums for scales by row, and DeepGEMM for blocks."""
    for has_blocks in (False, True):
        for m, n, k in FP8_SHAPES:
            yield _row(f"{m} x {n} x {k}, {'blocks' if has_blocks else 'rows'}", fp8_times(m, n, k, has_blocks), "peer")


def _humming(weight: torch.Tensor) -> Contender:
    from humming.layer import HummingLayer

    config = {"dtype": "uint4", "group_size": GROUP}
    layer = HummingLayer(shape_n=len(weight), shape_k=weight.shape[1], weight_config=config, torch_dtype=weight.dtype)
    layer.cuda().load_from_unquantized(weight)
    layer.transform()
    return layer


@cache
def _int4_weights(n: int, k: int) -> list[tuple[Inputs, dict[str, Contender]]]:
    """Returns copies of a weight in our layout, each with the peers that hold a weight of their own."""

    def peers() -> dict[str, Contender]:
        dense, pairs = normal(n, k), normal(k // GROUP, n, 2)
        tiled = torch._convert_weight_to_int4pack(random_words(n, k // 2, dtype=torch.uint8), 8)
        found = {
            "bf16 cuBLAS": lambda a: a @ dense.T,
            "torch": lambda a: torch._weight_int4pack_mm(a, tiled, GROUP, pairs),
        }
        return found | ({"Humming": _humming(dense)} if find_spec("humming") else {})

    weights = input_sets(lambda: (random_words(n, k // 8), random_scales(n, k // GROUP, dtype=torch.bfloat16)))
    return [(each, peers()) for each in weights]


def int4_times(m: int, n: int, k: int) -> dict[str, float]:
    program, weights = _int4_program(), _int4_weights(n, k)[: None if m <= 1024 else 4]
    sets = [(normal(m, k), *ours, normal(n), normal(m, n), peers) for ours, peers in weights]
    a, words, scales, bias, residual, peers = sets[0]
    codes = (words[..., None] >> torch.arange(0, 32, 4, device="cuda") & 15).view(n, k)
    check(program(*sets[0][:-1]), a.float() @ ((codes - 8) * spread(scales, codes)).T + bias + residual, 2e-2)
    contenders = {
        name: lambda *given, name=name: given[-1][name](given[0]) for name in peers if name != "torch" or m <= 64
    }
    return race({"opfuse": lambda *given: program(*given[:-1]), **contenders}, sets)


def int4_rows() -> Iterator[dict[str, object]]:
    for m, n, k in INT4_SHAPES:
        times = int4_times(m, n, k)
        yield _row(f"{m} x {n} x {k}", times, "Humming", "torch") | {"bf16 cuBLAS": times["bf16 cuBLAS"]}
    _int4_weights.cache_clear()


def row_sweep() -> Iterator[dict[str, object]]:
    """Yields the times of an int4 weight of 14336 x 4096 for each M in ROW_COUNTS."""
    for m in ROW_COUNTS:
        times = int4_times(m, 14336, 4096)
        yield {"M": m, **{name: times.get(name, "") for name in ("opfuse", "Humming", "bf16 cuBLAS")}}
    _int4_weights.cache_clear()


def _stored(name: str, n: int, k: int) -> Inputs:
    """Returns a weight for the example of that name."""
    match name:
        case "compressed_tensors":
            return random_words(n, k // 8), random_scales(n, k // GROUP, dtype=torch.bfloat16)
        case "gptq" | "awq":
            codes = random_words(k // 8, n) if name == "gptq" else random_words(k, n // 8)
            return codes, random_words(k // GROUP, n // 8), random_scales(k // GROUP, n, dtype=torch.float16)
        case "mxfp4":
            return random_words(n, k // 32, 16, dtype=torch.uint8), random_words(
                n, k // 32, dtype=torch.uint8
            ) % 4 + 120
        case "nf4":
            return (
                random_words(n, k // 2, dtype=torch.uint8),
                random_scales(n, k // 64),
                normal(16, dtype=torch.float32),
            )
    return random_words(n, k, dtype=torch.int8), random_scales(n, 1, dtype=torch.bfloat16)


def format_rows(n: int = 14336, k: int = 4096) -> Iterator[dict[str, object]]:
    """Times the programs of examples/quantised. Each is held to cuBLAS's product with the weight that it decodes."""
    counts = (1, 16, 64, 256)
    dense = input_sets(lambda: [normal(n, k)])
    times = {f"M = {m}": race({"": lambda w, a=normal(m, k): a @ w.T}, dense)[""] for m in counts}  # noqa: B008
    yield {"weight": "bf16, by cuBLAS", **times}
    for label, (name, constants, options) in FORMATS.items():
        text, weights = (_EXAMPLES / f"{name}.mlir").read_text(), input_sets(partial(_stored, name, n, k))
        if constants:
            sets = [[opfuse.compile(text, constants=dict(zip(constants, each, strict=True)))] for each in weights]
        else:
            program = opfuse.compile(text, **options)
            sets = [[partial(with_weights, program, each)] for each in weights]
        dtype = torch.float16 if name in ("gptq", "awq") else torch.bfloat16
        weight = sets[0][0](torch.eye(k, dtype=dtype, device="cuda")).float()
        for m in counts:
            a = normal(m, k, dtype=dtype)
            first, *_ = [layer(a) for (layer,) in sets]  # a program with constants repacks them at its first call
            check(first, a.float() @ weight, 2e-2)
            times[f"M = {m}"] = race({"": lambda layer, a=a: layer(a)}, sets)[""]
        yield {"weight": label, **times}


def with_weights(program: Contender, weights: Inputs, x: torch.Tensor) -> torch.Tensor:
    return program(x, *weights)
