"""What the planner decides, which needs no GPU to see."""

import numpy as np
import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.scratch import lay_out_scratch
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.passes.registry import ONE_KERNEL_EACH
from opfuse.program import entry_function
from tests.gpu.test_maps import reordered
from tests.gpu.test_projections import IN_PLACE
from tests.plan_memory import check_memory
from tests.programs import ROOT, random, trace


def planner(body, *types):
    module = opfuse.parse(trace(body, *types))
    opfuse.Pipeline("to-cuda").run(module)
    return Planner(entry_function(module), CUDA_KERNELS)


def contiguous(shape):
    return Layout(shape, contiguous_strides(shape))


def launched(planner, *layouts):
    layouts = [each if isinstance(each, Layout) else contiguous(each) for each in layouts]
    return [launch.variant for launch in planner.plan(layouts, DeviceInfo()).launches]


PRODUCT = (lambda ops, a, w: ops.matmul(a, ops.transpose(w, perm=[1, 0]))), "?x?xbf16", "?x?xbf16"


def test_many_layers_need_the_scratch_of_one():
    def layers(count):
        def body(ops, x, w, weight):
            for _ in range(count):
                x = ops.add(x, ops.matmul(ops.relu(ops.matmul(ops.rms_norm(x, weight, eps=1e-5), w)), w))
            return x

        return lay_out_scratch(planner(body, "?x512xbf16", "512x512xbf16", "512xbf16").main_plan(DeviceInfo()))[1]

    assert layers(32) == layers(3) == 3 * 4096 * 512 * 2


@pytest.mark.parametrize(
    "weights, copies",
    [
        (Layout((4096, 4096), (4096, 1)), 0),
        (Layout((4096, 4096), (1, 4096)), 0),
        (Layout((50257, 4096), (4096, 1)), 0),
        (Layout((4096, 4096), (4096, 1), misalignment=2), 1),
        (Layout((50257, 4096), (1, 50257)), 1),
    ],
)
def test_odd_weights_stay_on_tensor_cores_and_are_copied_only_if_need_be(weights, copies):
    *copied, product = launched(planner(*PRODUCT), (2048, 4096), weights)
    assert [each.name for each in copied] == ["copy"] * copies and product.instance.startswith("HopperGemm")


@pytest.mark.parametrize("target, k, copies", [("sm_80", 40, 0), ("sm_80", 37, 2), ("sm_90a", 37, 0)])
def test_cp_async_never_reaches_past_the_end_of_an_argument(target, k, copies):
    plan = planner(*PRODUCT).plan([contiguous((1, k)), Layout((8192, k), (40, 1))], DeviceInfo(target))
    assert [launch.variant.name for launch in plan.launches].count("copy") == copies


def test_a_few_variants_serve_every_number_of_rows():
    product = planner(*PRODUCT)
    assert len({variant for m in range(1, 4097, 7) for variant in launched(product, (m, 4096), (4096, 4096))}) <= 36


@pytest.mark.parametrize("m", [1, 32])
@pytest.mark.parametrize("n", [3584, 4096, 5120, 6144, 7168, 9216, 10240, 11008, 12288, 14336])
def test_few_rows_stream_their_weights_on_nearly_every_multiprocessor(m, n):
    plan = planner(*PRODUCT).plan([contiguous((m, 8192)), contiguous((n, 8192))], DeviceInfo())
    assert plan.launches[0].config.blocks > 0.8 * DeviceInfo().multiprocessors


def _product(element, a, b, device):
    """The variants for a product of these layouts."""
    types = ("x".join(["?"] * len(each.shape) + [element]) for each in (a, b))
    return planner(lambda ops, a, b: ops.matmul(a, b), *types).plan([a, b], device).variants


def test_tf32_reads_images_with_their_channels_apart_in_place():
    (gemm,) = _product("f32", contiguous((128, 256)), contiguous((64, 256, 3136)), DeviceInfo(tf32=True))
    assert "TransposingMainloop" in gemm.instance


def test_strided_pixels_are_one_tall_product():
    pixels, weight = Layout((64, 7, 7, 256), (50176, 7168, 512, 1)), Layout((256, 512), (1, 256))
    (gemm,) = _product("bf16", pixels, weight, DeviceInfo())
    assert "Im2colOperand" in gemm.instance
    assert [each.name for each in _product("bf16", pixels, weight, DeviceInfo("sm_80"))] == ["copy", "gemm_mma"]


def test_a_small_result_of_a_long_contraction_is_split():
    assert [each.name.split("_")[1] for each in launched(planner(*PRODUCT), (64, 65536), (64, 65536))] == [
        "partial",
        "sum",
    ]


def test_attention_on_views_copies_nothing_and_writes_its_readers_layout():
    def body(ops, stacked):
        parts = (ops.reshape(ops.slice(stacked, axis=1, start=i, stop=i + 1), type="2x8x90x64xf16") for i in range(3))
        q, k, v = (ops.transpose(part, perm=[0, 2, 1, 3]) for part in parts)
        return ops.transpose(ops.attention(q, k, v), perm=[0, 2, 1, 3])

    assert [each.name for each in launched(planner(body, "2x3x8x90x64xf16"), (2, 3, 8, 90, 64))] == [
        "attention_dense_d64"
    ]


@pytest.mark.parametrize("path", ["tests/cases/attention/paged_append_then_decode.mlir", "examples/llama_decode.mlir"])
def test_appending_to_a_donated_pool_copies_nothing(path):
    program = opfuse.compile(ROOT / path, target="cpu")
    opfuse.Pipeline("lower-to-cuda").run(program.module)
    plan = Planner(entry_function(program.module), CUDA_KERNELS, program._donations).main_plan(DeviceInfo())
    assert len(program._donations) == 2 and "copy" not in [launch.variant.name for launch in plan.launches]


@pytest.mark.parametrize(
    "name, copies", [("map", 0), ("scan", 0), ("residual", 0), ("as a factor", 1), ("reversed", 1)]
)
def test_a_result_is_written_into_its_donated_argument_where_that_is_safe(name, copies):
    module = opfuse.parse(trace(IN_PLACE[name], *["64x64xf16"] * 3, donate=[0]))
    opfuse.Pipeline("to-cuda").run(module)
    assert len(Planner(entry_function(module), CUDA_KERNELS, {0: 0}).main_plan(DeviceInfo()).launches) == 1 + copies


def test_moving_rows_within_a_donated_pool_copies_only_those_rows():
    arguments = [random("64x8xf16"), np.array([0, 1], np.int32), np.array([1, 0], np.int32)]
    plan = check_memory(trace(reordered, *arguments, donate=[0]), arguments)
    assert [launch.variant.name for launch in plan.launches] == ["map_take", "map_put"]


def test_a_kernel_that_gathers_from_its_own_target_works_on_a_copy():
    arguments = [random("64x8xf16"), np.array([0, 1], np.int32), np.array([1, 0], np.int32)]
    fused = opfuse.compile(trace(reordered, *arguments), target="cpu").module
    text = str(fused).replace("tensor<64x8xf16>,", "tensor<64x8xf16> {opf.donate},", 1)
    plan = check_memory(text, arguments, pipeline="")
    assert [launch.variant.name.partition("_")[0] for launch in plan.launches] == ["copy", "map", "copy"]


def flat_put(ops, x, y, at):
    return ops.put(ops.reshape(x, type="16xf32"), at, ops.cast(at, to="f32"), axis=0)


HAZARDS = {
    "read after its result": lambda ops, x, y, at: (ops.neg(x), y, ops.reduce(x, kind="sum", axes=[0])),
    "swapped": lambda ops, x, y, at: (y, x),
    "transposed": lambda ops, x, y, at: (ops.transpose(x, perm=[1, 0]), y),
    "returned again": lambda ops, x, y, at: (x, y, *[ops.neg(at)] * 2),
    "read after a put": lambda ops, x, y, at: (ops.put(x, at, y, axis=0), y, ops.cumsum(x)),
    "read after a put into its reshape": lambda ops, x, y, at: (flat_put(ops, x, y, at), y, ops.cumsum(x)),
}


@pytest.mark.parametrize("name", HAZARDS)
def test_a_donated_argument_keeps_its_old_contents_while_they_are_needed(name):
    arguments = [random("4x4xf32"), random("4x4xf32", 1), np.array([3, 2, 1, 0], np.int32)]
    check_memory(trace(HAZARDS[name], *arguments, donate=[0, 1]), arguments, ONE_KERNEL_EACH)


def test_q_k_and_v_are_one_launch():
    for name, count in (("decoder_layer", 8), ("llama_prefill", 7)):
        module = opfuse.load(ROOT / "examples" / f"{name}.mlir")
        opfuse.Pipeline("to-cuda").run(module)
        assert len(Planner(entry_function(module), CUDA_KERNELS).main_plan(DeviceInfo()).launches) == count


def test_attentions_scratch_does_not_grow_with_the_lengths():
    decode = planner(lambda ops, q, k: ops.attention(q, k, k), "1x?x32x128xbf16", "1x?x8x128xbf16")
    sizes = [(1, 2**13), (1, 2**20), (2**7, 2**20), (2**20, 2**20)]
    plans = [decode.plan([contiguous((1, s, 32, 128)), contiguous((1, t, 8, 128))], DeviceInfo()) for s, t in sizes]
    assert max(lay_out_scratch(plan)[1] for plan in plans) < 32 << 20


@pytest.mark.parametrize("shape, axis", [((1, 2**28), 1), ((8, 2**22), 1), ((16384, 4096), 0), ((2**22, 64), 0)])
def test_a_scan_is_one_launch_with_under_a_hundredth_of_its_input_besides(shape, axis):
    plan = planner(lambda ops, x: ops.cumsum(x, axis=axis), "?x?xf32").plan([contiguous(shape)], DeviceInfo())
    assert len(plan.launches) == 1
    assert plan.workspace_bytes + lay_out_scratch(plan)[1] < 0.01 * 4 * shape[0] * shape[1]
