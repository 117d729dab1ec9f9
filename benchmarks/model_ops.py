"""Times pooling, the convolutions that opfuse compiles, and scatters that add, through torch.compile."""

from collections.abc import Iterator

import torch

from benchmarks.versus_torch import Case, Operand, summary, time_cases

_CHANNELS_LAST = (0, 2, 3, 1)


def _on_image(
    code: str, shape: tuple[int, ...], order: tuple[int, ...] | None = None, **others: tuple[int, ...]
) -> Case:
    weights = {name: Operand(sizes, scale=0.1) for name, sizes in others.items()}
    return Case(f"x = {code}", {"x": Operand(shape, order=order), **weights})


class _OneFrequent(Operand):
    """Indices of which a tenth are the same."""

    def make(self, device: str = "cuda") -> torch.Tensor:
        return torch.where(torch.rand(self.shape, device=device) < 0.1, 7, super().make(device))


class _Zipf(Operand):
    """Indices among which n is about as frequent as 1 / n."""

    def make(self, device: str = "cuda") -> torch.Tensor:
        return (self.bound ** torch.rand(self.shape, device=device)).long() - 1


def _index_add(
    rows: int,
    count: int,
    *columns: int,
    dtype: torch.dtype = torch.float32,
    margin: int = 0,
    indices: type[Operand] = Operand,
    method: str = "index_add",
) -> Case:
    operands = {"x": Operand((rows, *columns), dtype), "y": Operand((count, *columns), dtype, margin=margin)}
    return Case(f"x = x.{method}(0, at, y)", operands | {"at": indices((count,), torch.int64, bound=rows)})


_WIDE = "F.conv2d(x, w, b, padding=3, groups=96)"
WINDOWS = {
    "depthwise 7 x 7, 64 x 96 x 56 x 56": _on_image(_WIDE, (64, 96, 56, 56), w=(96, 1, 7, 7), b=(96,)),
    "the same, channels last": _on_image(_WIDE, (64, 96, 56, 56), _CHANNELS_LAST, w=(96, 1, 7, 7), b=(96,)),
    "depthwise 3 x 3, 64 x 144 x 56 x 56, channels last": _on_image(
        "F.conv2d(x, w, padding=1, groups=144)", (64, 144, 56, 56), _CHANNELS_LAST, w=(144, 1, 3, 3)
    ),
    "depthwise 31, 32 x 512 x 1000": _on_image(
        "F.conv1d(x, w, padding=15, groups=512)", (32, 512, 1000), w=(512, 1, 31)
    ),
    "patches of 16 x 16, 64 x 3 x 224 x 224": _on_image(
        "F.conv2d(x, w, b, 16)", (64, 3, 224, 224), w=(768, 3, 16, 16), b=(768,)
    ),
    "1 x 1, 64 x 256 x 28 x 28": _on_image("F.conv2d(x, w).relu()", (64, 256, 28, 28), w=(128, 256, 1, 1)),
    "1 x 1 to 128, 64 x 256 x 56 x 56 f32": Case(
        "x = F.conv2d(x, w)",
        {"x": Operand((64, 256, 56, 56), torch.float32), "w": Operand((128, 256, 1, 1), torch.float32)},
    ),
    "1 x 1 to 512 with stride 2, 64 x 256 x 56 x 56, channels last": _on_image(
        "F.conv2d(x, w, None, 2)", (64, 256, 56, 56), _CHANNELS_LAST, w=(512, 256, 1, 1)
    ),
    "max pooling 3 x 3, 64 x 64 x 112 x 112": _on_image("F.max_pool2d(x, 3, 2, 1)", (64, 64, 112, 112)),
    "adaptive average, 32 x 512 x 60 x 60 to 7 x 7": _on_image("F.adaptive_avg_pool2d(x, 7)", (32, 512, 60, 60)),
}
SCATTERS = {
    "32768 rows of 2048 into 4096, bf16": _index_add(4096, 32768, 2048, dtype=torch.bfloat16),
    "2^20 rows of 64 into 100000": _index_add(100_000, 2**20, 64),
    "the same, a tenth to one row": _index_add(100_000, 2**20, 64, indices=_OneFrequent),
    "131072 rows of 64 into 100000, a tenth to one": _index_add(100_000, 2**17, 64, indices=_OneFrequent),
    "77888 misaligned rows of 76 into 13792, f16": _index_add(13792, 77888, 76, dtype=torch.float16, margin=1),
    "those, a tenth to one row": _index_add(13792, 77888, 76, dtype=torch.float16, margin=1, indices=_OneFrequent),
    "1500000 rows of 6 into 460000": _index_add(460_000, 1_500_000, 6),
    "10000 rows of 32 into 10^6, in place": _index_add(10**6, 10_000, 32, method="index_add_"),
    "12000 numbers into 75000": _index_add(75_000, 12_000),
    "those, by Zipf's law": _index_add(75_000, 12_000, indices=_Zipf),
    "2^23 numbers into 1000": _index_add(1000, 2**23),
    "2^23 numbers into 2^20": _index_add(2**20, 2**23),
    "histc of 2^24 numbers, 256 bins": Case("x = x.histc(256, -3, 3)", {"x": Operand((2**24,), torch.float32)}),
}


def window_rows() -> Iterator[dict[str, object]]:
    table = time_cases(WINDOWS)
    yield from table + summary(table)


def scatter_rows() -> Iterator[dict[str, object]]:
    table = time_cases(SCATTERS)
    yield from table + summary(table)
