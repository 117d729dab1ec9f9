"""Quantised linear layers in plain torch, for examples/generate.py.

They call no special op. Eager torch expands each weight on every call, and opfuse decodes it inside the product.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional


def _to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns FP8 codes, and a scale for each row."""
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


class Int4Linear(nn.Module):
    """Rounds each weight to the nearest of 16 steps between the extremes of its group. A byte holds two codes."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        groups = linear.weight.detach().float().unflatten(1, (-1, math.gcd(linear.in_features, 128)))
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scale = ((high - low) / 15).clamp(min=1e-6).to(linear.weight.dtype)
        zero = (-low / scale).round()
        codes = ((groups / scale).round() + zero).clamp(0, 15).to(torch.uint8).flatten(1)
        self.pairs = nn.Buffer(codes[:, 0::2] | codes[:, 1::2] << 4)
        self.scale, self.zero, self.bias = nn.Buffer(scale), nn.Buffer(zero.to(torch.uint8)), linear.bias

    def forward(self, x: Tensor) -> Tensor:
        codes = torch.stack([self.pairs & 15, self.pairs >> 4], -1).view(*self.scale.shape[:2], -1)
        return functional.linear(x, ((codes.to(x.dtype) - self.zero.to(x.dtype)) * self.scale).flatten(1), self.bias)


class Fp8Linear(nn.Module):
    """FP8 weights, with a scale for each output feature."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.codes, self.scale = map(nn.Buffer, _to_fp8(linear.weight.detach()))
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, (self.codes.float() * self.scale).to(x.dtype), self.bias)


class DynamicFp8Linear(Fp8Linear):
    """Also quantises each token, so that the product runs on FP8 tensor cores."""

    def forward(self, x: Tensor) -> Tensor:
        codes, scale = _to_fp8(x)
        return super().forward((codes.float() * scale).to(x.dtype))


FORMATS = {"int4": Int4Linear, "fp8": Fp8Linear, "fp8-dynamic": DynamicFp8Linear}


def quantise(module: nn.Module, format: str) -> None:
    """Replaces each linear layer inside the module."""
    for name, child in module.named_children():
        if type(child).__name__ == "Conv1D":  # GPT-2's, which holds its weight transposed
            child, source = nn.Linear(*child.weight.shape, device="meta"), child
            child.weight, child.bias = nn.Parameter(source.weight.T.contiguous()), source.bias
        if isinstance(child, nn.Linear):
            setattr(module, name, FORMATS[format](child))
        else:
            quantise(child, format)
