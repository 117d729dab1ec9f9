"""The configs that the planner may pick for a tensor-core GEMM are sound, and each kind builds cleanly."""

import importlib.util
import random

import pytest

from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.cuda.kernels.gemm import configs
from opfuse.backends.cuda.kernels.gemm.tiles import K_BLOCK_BYTES, Sizes, Tiling
from tests.gpu.test_gemm import force_tiling, layer
from tests.programs import trace
from tests.reversed_scheduler import reverse_the_tiles
from tests.unit.test_kernels_build import build

DEVICES = [DeviceInfo(), DeviceInfo(multiprocessors=8, max_cluster=2), DeviceInfo("sm_80", 108)]


def random_sizes(pick):
    m, n, k = (round(2 ** pick.uniform(0, 15)) for _ in range(3))
    products, flag = pick.choice([1, 1, 2]), lambda: pick.random() < 0.7
    return Sizes(pick.choice([1, 1, 7]), m, n, 2 * k, products, flag(), flag(), may_swap=products == 1 and flag())


@pytest.mark.parametrize("device", DEVICES, ids=["whole", "partition", "sm_80"])
def test_every_ranked_config_can_run(device):
    pick = random.Random(0)
    for given in (random_sizes(pick) for _ in range(150)):
        ranked = configs.ranked(given, device)
        assert len({tiling.label for tiling in ranked}) == len(ranked) > 0
        for tiling in ranked:
            sizes = given.swapped() if tiling.swaps else given
            before_last_split = (tiling.splits - 1) * tiling.k_tiles(sizes) * tiling.k_blocks * K_BLOCK_BYTES
            assert before_last_split < sizes.k_bytes
            assert tiling.cluster <= (min(device.max_cluster, 8) if device.is_hopper else 1)
            assert tiling.splits > 1 or not tiling.in_cluster
            assert tiling.columns(sizes) % (2 if tiling.m < 64 or tiling.in_cluster else 8) == 0


def linear_layer(ops, a, w, bias, residual):
    return layer(ops, a, ops.transpose(w, perm=[1, 0]), bias, residual)


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs the cuda12 or cuda13 extra")
@pytest.mark.parametrize(
    "tiling",
    [
        Tiling(256, 136, swaps=True),
        Tiling(192, 192),
        Tiling(128, 192, ping_pong=True),
        Tiling(128, 192, in_cluster=True),
        Tiling(128, 256, defers=True),
    ],
    ids=str,
)
def test_the_largest_tile_of_each_kind_has_no_spill(monkeypatch, tiling):
    force_tiling(monkeypatch, tiling)
    if tiling.defers:  # a ragged scheduler leaves it the fewest registers
        reverse_the_tiles(monkeypatch, is_ragged=True)
    text = trace(linear_layer, "?x?xbf16", "?x?xbf16", "?xbf16", "?x?xbf16")
    assert build(text, "sm_90a") == [f"gemm_add_gelu_{tiling}"]
