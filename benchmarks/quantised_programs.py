"""Builds a Llama layer whose linear layers are quantised. Nothing in it is fused, and it needs no torch and no GPU."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from opfuse import build
from opfuse.dialects.values import rank, static_shape

GROUP = 128
FORMATS = ("bf16", "int4", "int8", "fp8-tensor", "fp8-rows", "fp8-blocks")


@dataclass(frozen=True)
class Sizes:
    """Those of Llama-3-8B, by default."""

    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128

    def matrices(self) -> dict[str, tuple[int, int]]:
        """Returns each weight's output and input features."""
        q, kv, width = self.heads * self.head_size, self.kv_heads * self.head_size, self.width
        attention = {"wq": (q, width), "wk": (kv, width), "wv": (kv, width), "wo": (width, q)}
        return attention | {"gate": (self.hidden, width), "up": (self.hidden, width), "down": (width, self.hidden)}


def stored_types(format: str, n: int, k: int) -> dict[str, str]:
    """Returns the tensors that hold a weight, by the suffix of their names."""
    return {
        "bf16": {"": f"{n}x{k}xbf16"},
        "int4": {"": f"{n}x{k // 8}xi32", "_scale": f"{n}x{k // GROUP}xbf16"},
        "int8": {"": f"{n}x{k}xi8", "_scale": f"{n}x1xbf16"},
        "fp8-tensor": {"": f"{n}x{k}xf8E4M3FN", "_scale": "f32"},
        "fp8-rows": {"": f"{n}x{k}xf8E4M3FN", "_scale": f"{n}x1xf32"},
        "fp8-blocks": {"": f"{n}x{k}xf8E4M3FN", "_scale": f"{-(-n // GROUP)}x{k // GROUP}xf32"},
    }[format]


def _weight(format: str, codes: SSAValue, scale: SSAValue | None) -> SSAValue:
    if scale is None:
        return codes
    if format == "int4":
        return build.dequantize(build.unpack(codes, bits=4, axis=1), scale, 8, block=[1, GROUP])
    block = {"fp8-tensor": [0, 0], "fp8-blocks": [GROUP, GROUP]}.get(format, [1, 0])
    return build.dequantize(codes, scale, block=block, element="bf16")


def _activations(format: str, x: SSAValue) -> SSAValue:
    """Returns x as a product sees it: through FP8 with a fixed scale, one for each token, or one for each group."""
    if not format.startswith("fp8"):
        return x
    rows, width, last = [build.dim(x, axis) for axis in range(rank(x) - 1)], static_shape(x)[-1] or 0, rank(x) - 1
    group = GROUP if format == "fp8-blocks" else 0
    wide = build.cast(build.reshape(x, [*rows, width // group, group]) if group else x, "f32")
    if format == "fp8-tensor":
        scale = build.constant(2.0**-4, "f32")
        return build.dequantize(
            build.cast(build.div(wide, scale), "f8E4M3FN"), scale, block=[0] * rank(x), element="bf16"
        )
    scale = build.div(build.max(build.reduce(build.abs(wide), kind="max", axes=[-1], keepdims=True), 1e-4), 448.0)
    codes = build.cast(build.div(wide, scale), "f8E4M3FN")
    if group:
        codes, scale = build.reshape(codes, [*rows, width]), build.reshape(scale, [*rows, width // group])
    return build.dequantize(codes, scale, block=[*[1] * last, group], element="bf16")


def layer(format: str, is_decode: bool, sizes: Sizes = Sizes()) -> ModuleOp:
    """Returns examples/llama_decode.mlir or llama_prefill.mlir, with each weight in that format."""
    heads = f"{sizes.kv_heads}x{sizes.head_size}xbf16"
    types = {"x": f"{'?x' * (2 - is_decode)}{sizes.width}xbf16", "positions": "?xi32"}
    if is_decode:
        types |= {"slots": "?xi32", "keys": f"?x16x{heads}", "values": f"?x16x{heads}"}
        types |= {"starts": "?xi32", "page_table": "?x?xi32", "lengths": "?xi32"}
    types |= dict.fromkeys(("norm1", "norm2"), f"{sizes.width}xbf16")
    for name, shape in sizes.matrices().items():
        types |= {name + suffix: type for suffix, type in stored_types(format, *shape).items()}

    def body(x: SSAValue, positions: SSAValue, **given: SSAValue) -> SSAValue:
        rows = [build.dim(x, axis) for axis in range(rank(x) - 1)]

        def linear(x: SSAValue) -> Callable[[str], SSAValue]:
            a = _activations(format, x)
            return lambda name: build.matmul(
                a, build.transpose(_weight(format, given[name], given.get(f"{name}_scale")), perm=[1, 0])
            )

        def appended(name: str, new: SSAValue) -> SSAValue:
            flat = build.reshape(given[name], [-1, sizes.kv_heads, sizes.head_size])
            return build.reshape(
                build.put(flat, given["slots"], new, axis=0), [-1, 16, sizes.kv_heads, sizes.head_size]
            )

        project = linear(build.rms_norm(x, given["norm1"], eps=1e-5))
        counts = {"wq": sizes.heads, "wk": sizes.kv_heads, "wv": sizes.kv_heads}
        q, k, v = (build.reshape(project(name), [*rows, count, sizes.head_size]) for name, count in counts.items())
        q, k = (build.rope(each, positions, theta=5e5) for each in (q, k))
        if is_decode:
            tables = (given[name] for name in ("starts", "page_table", "lengths"))
            attended = build.paged_attention(q, appended("keys", k), appended("values", v), *tables)
        else:
            attended = build.attention(q, k, v, causal="top_left")
        y = build.add(x, linear(build.reshape(attended, [*rows, sizes.heads * sizes.head_size]))("wo"))
        project = linear(build.rms_norm(y, given["norm2"], eps=1e-5))
        return build.add(y, linear(build.mul(build.silu(project("gate")), project("up")))("down"))

    donated = {"keys": " {opf.donate}", "values": " {opf.donate}"}
    return build.module(body, **{name: f"tensor<{type}>{donated.get(name, '')}" for name, type in types.items()})
