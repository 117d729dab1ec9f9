"""Rewrites printed/: programs as IREE's MLIR tools print them, each with inputs and its framework's own results.

It needs torch, jax, iree-base-compiler and iree-base-runtime. The tests need none of them.
"""

import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import torch
from iree import compiler, runtime
from iree.compiler.extras.fx_importer import FxImporter
from iree.compiler.tools.binaries import find_tool
from torch import nn
from torch.export import Dim
from torch.nn import functional

HERE = Path(__file__).parent
FROM_TORCH = ["--torchdynamo-export-to-torch-backend-pipeline", "--torch-backend-to-linalg-on-tensors-backend-pipeline"]
FUSED = ["--linalg-generalize-named-ops", "--linalg-fuse-elementwise-ops", "--linalg-fold-unit-extent-dims", "--cse"]
GENERIC = ["--mlir-print-op-generic", "--mlir-print-debuginfo"]
random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape).astype(np.float32)


def iree_opt(text, flags):
    return subprocess.run(
        [find_tool("iree-opt"), *flags], input=text, text=True, stdout=subprocess.PIPE, check=True
    ).stdout


def save(name, text, arguments, results):
    (HERE / "printed" / f"{name}.mlir").write_text(text)
    named = {
        f"{kind}{number}": np.asarray(x)
        for kind, arrays in (("arg", arguments), ("result", results))
        for number, x in enumerate(arrays)
    }
    np.savez_compressed(HERE / "printed" / f"{name}.npz", **named)


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *arguments):
        return self.function(*self.layers, *arguments)


@torch.no_grad()
def from_torch(name, model, arguments, dynamic=None, flags=()):
    tensors = tuple(map(torch.from_numpy, arguments))
    program = torch.export.export(model.eval(), tensors, dynamic_shapes=dynamic and (tuple(dynamic),))
    (importer := FxImporter()).import_frozen_program(program.run_decompositions() if name == "sdpa" else program)
    results = model(*tensors)
    text = iree_opt(str(importer.module), [*FROM_TORCH, *flags])
    save(name, text, arguments, results if isinstance(results, tuple) else [results])


def from_jax(name, function, arguments):
    text = iree_opt(jax.jit(function).lower(*arguments).as_text(), ["--iree-stablehlo-input-transformation-pipeline"])
    save(name, text, arguments, jax.jit(function)(*arguments))


def from_text(name, text, arguments, flags=()):
    """IREE itself runs the program."""
    lowered = iree_opt(text, ["--convert-elementwise-to-linalg"])
    binary = compiler.compile_str(
        lowered,
        target_backends=["llvm-cpu"],
        extra_args=[
            "--iree-llvmcpu-target-cpu=generic",
            "--iree-llvmcpu-disable-distribution",
            "--iree-llvmcpu-link-embedded=false",
        ],
    )
    results = runtime.load_vm_flatbuffer(binary, driver="local-sync").main(*arguments)
    save(name, iree_opt(text, flags), arguments, [each.to_host() for each in results])


def arithmetic():
    """Returns a program that applies each arith and math op to tensors."""
    f, i, b, wide = (f"tensor<12x{each}>" for each in ("f32", "i8", "i1", "i32"))
    unary = "absf asinh atan cbrt ceil cos cosh erf exp exp2 expm1 floor round roundeven sin sinh tan tanh trunc"
    integer = "addi subi muli divsi divui remsi remui floordivsi ceildivsi maxsi minsi maxui minui andi ori xori"
    ordered = "oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno"
    lines = [
        *((f"math.{name} %x : {f}", f) for name in unary.split()),
        *((f"math.{name} %unit : {f}", f) for name in ["asin", "acos", "atanh", "log1p"]),
        *((f"math.{name} %large : {f}", f) for name in ["acosh", "log", "log2", "log10", "sqrt", "rsqrt"]),
        *((f"math.{name} %large, %x : {f}", f) for name in ["atan2", "copysign", "powf"]),
        *((f"arith.{name} %odd, %y : {f}", f) for name in ["maximumf", "minimumf", "maxnumf", "minnumf"]),
        *((f"arith.cmpf {name}, %odd, %y : {f}", b) for name in ordered.split()),
        *((f"arith.{name} %i, %j : {i}", i) for name in integer.split()),
        *((f"arith.cmpi {name}, %i, %j : {i}", b) for name in ["ne", "slt", "sge", "ult", "uge"]),
        *((f"arith.{name} %i, %count : {i}", i) for name in ["shli", "shrsi", "shrui"]),
        *((f"arith.{name} %i : {i} to {to}", to) for name, to in [("extsi", wide), ("extui", wide)]),
        *((f"arith.{name} %i : {i} to {to}", to) for name, to in [("trunci", b), ("uitofp", f)]),
        *((f"arith.{name} %less : {b} to {to}", to) for name, to in [("extsi", wide), ("extui", wide), ("sitofp", f)]),
        (f"arith.select %less, %x, %y : {b}, {f}", f),
        (f"arith.fptosi %x : {f} to {wide}", wide),
    ]  # fmt: skip
    types = ", ".join(type for _, type in lines)
    names = [
        *(f"%{name}: {f}" for name in ["x", "y", "odd", "unit", "large"]),
        *(f"%{name}: {i}" for name in ["i", "j", "count"]),
    ]
    body = [f"%less = arith.cmpf olt, %x, %y : {f}", *(f"%{number} = {line}" for number, (line, _) in enumerate(lines))]
    body.append(f"return {', '.join(f'%{number}' for number in range(len(lines)))} : {types}")
    x = np.array([-2.5, -1.5, -0.5, -0.25, -0.0, 0, 0.25, 0.5, 1.5, 2.5, 3, 1.2], np.float32)
    y, odd = np.roll(x, 3), np.where(np.arange(12) % 3, x, np.nan).astype(np.float32)
    y[[3, 4]], odd[[5, 7]] = np.nan, [y[5], np.inf]
    integers = [
        [-127, -9, -8, -1, 0, 1, 7, 8, 9, 127, 5, -5],
        [2, 4, -4, 3, 1, -1, -2, 8, 100, -3, 5, -7],
        [*range(8), 0, 1, 2, 3],
    ]
    arguments = [x, y, odd, x / 4, abs(x) + 1, *(np.array(each, np.int8) for each in integers)]
    return "\n".join([f"func.func @main({', '.join(names)}) -> ({types}) {{", *body, "}"]), arguments


def swiglu(norm, gate, up, down, x):
    return x + down(functional.silu(gate(norm(x))) * up(norm(x)))


def causal_attention(q, k, v):
    hidden = torch.arange(k.shape[-2])[None] > torch.arange(q.shape[-2])[:, None]
    return (q @ k.transpose(-1, -2) * 0.25).masked_fill(hidden, -torch.inf).softmax(-1) @ v


def reductions(x):
    return x.sum(0), x.mean(1, keepdim=True), x.argmax(1), x.prod(1), (x > 0).any(1), x.cumsum(1), x.softmax(0)


def movement(x, at):
    padded = functional.pad(x, (1, 2, 0, 1, 1, 0), value=1.5)
    return x.transpose(0, 1).reshape(4, -1), x[1:, ::2], padded, x.flip(0), torch.cat([x, x]), x[:, at, at]


def in_jax(x, at):
    part = jax.lax.dynamic_slice(x, (at[0], 1), (2, 2))
    return x.argmax(1), jax.nn.gelu(x.T @ x), x[at], jax.lax.dynamic_update_slice(x, part, (at[1], 0)), jnp.tril(x)


def main():
    torch.manual_seed(0)
    n, m, heads = Dim("n", min=3), Dim("m", min=2), [floats(2, 3, 5, 16) for _ in range(3)]
    residual = Function(lambda x, w, bias: functional.gelu(x @ w + bias) + x)
    from_torch("residual", residual, [floats(6, 8), floats(8, 8), floats(8)], [{0: n}, None, None])
    layers = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(8, 16, bias=False), nn.Linear(16, 8)
    from_torch("swiglu", Function(swiglu, *layers), [floats(3, 5, 8)], [{0: n, 1: m}])
    from_torch("attention", Function(causal_attention), heads, [{2: n}] * 3, GENERIC)
    from_torch(
        "sdpa", Function(functional.scaled_dot_product_attention), heads, flags=["--linalg-specialize-generic-ops"]
    )
    causal = Function(lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True))
    from_torch("causal", causal, heads, [{2: n}] * 3)
    from_torch("encoder", nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), [floats(2, 5, 16)], flags=FUSED)
    from_torch(
        "embedding",
        Function(lambda table, at: table(at).relu(), nn.Embedding(10, 4)),
        [random.integers(0, 10, (3, 2))],
        [{0: n}],
    )
    convolutions = nn.Conv2d(3, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1, groups=2)
    from_torch("convolution", nn.Sequential(*convolutions), [floats(2, 3, 8, 8)])
    from_torch("reductions", Function(reductions), [floats(3, 4)], [{0: n, 1: m}])
    from_torch("movement", Function(movement), [floats(3, 4, 6), np.array([3, -1, 0])], [{0: n}, None])
    from_jax("jax", in_jax, [floats(4, 5), np.array([1, 2, 0], np.int32)])
    matrices = [floats(4, 4), floats(4, 4), floats(4), floats(2, 4, 4), random.integers(-128, 128, (4, 4), np.int8)]
    named = (HERE / "written" / "named_ops.mlir").read_text()
    from_text("named_ops", named, [*matrices, floats(1, 6, 6, 2), floats(2, 2, 2, 3)])
    indexing = (HERE / "written" / "indexing.mlir").read_text()
    from_text("indexing", indexing, [floats(4, 6), floats(5, 6), np.array([3, 0], np.int32)])
    from_text("arithmetic", *arithmetic())


if __name__ == "__main__":
    main()
