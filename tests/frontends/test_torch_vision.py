"""Convolutions, pooling and norms over channels: their values, their kernels and their memory order."""

import pytest

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def true_f32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def check(compiler, function, *inputs, **options):
    results, expected = compiler(function, **options)(*inputs), function(*inputs)
    tolerance = 2e-5 if inputs[0].dtype is torch.float32 else 4e-2
    torch.testing.assert_close(results, expected, rtol=tolerance, atol=tolerance, check_stride=True)


CONVOLUTIONS = {  # the layer, the input's shape, and the kernel
    "patches": (lambda: nn.Conv2d(3, 16, 4, 4), (2, 3, 9, 12), "gemm"),
    "1 x 1": (lambda: nn.Conv2d(8, 16, 1), (2, 8, 5, 8), "gemm"),
    "1 x 1 with a stride": (lambda: nn.Conv2d(8, 16, 1, 2), (2, 8, 5, 6), "gemm"),
    "depthwise": (lambda: nn.Conv2d(8, 8, (3, 5), (2, 1), (1, 4), (1, 2), groups=8), (2, 8, 7, 9), "stencil"),
    "depthwise in 1-D": (lambda: nn.Conv1d(8, 8, 4, padding=3, groups=8), (2, 8, 9), "stencil"),
}


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_activation_are_one_kernel(compiler, name, layout):
    layer, shape, kernel = CONVOLUTIONS[name]
    model = nn.Sequential(layer(), nn.SiLU()).to(compiler.device)
    check(compiler, model, layout(torch.randn(shape, device=compiler.device)))
    assert compiler.kernels() == {kernel: 1}


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_one_program_serves_images_of_any_size(compiler, layout):
    weights = [torch.randn(shape, device=compiler.device) for shape in ((8, 1, 3, 3), (6, 8, 2, 2))]

    def function(x, depthwise, patches):
        x = F.conv2d(F.conv2d(x, depthwise, padding=1, groups=4), patches, stride=2) / 16
        pooled = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)
        adaptive = F.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 1)
        return pooled, F.max_pool2d(x, 2, return_indices=True), adaptive, F.group_norm(x, 2)

    for shape in ((5, 4, 21, 17), (7, 4, 28, 33)):  # torch 2.11 guards on the parity of a pooled size
        check(compiler, function, layout(torch.randn(shape, device=compiler.device)), *weights, dynamic=True)
    assert len(compiler.programs) == 1


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_a_group_norm_with_one_channel_in_each_group(compiler, layout):
    x, weight = layout(torch.randn(2, 3, 4, 5, device=compiler.device)), torch.randn(3, device=compiler.device)
    check(compiler, lambda x, w: (F.group_norm(x, 3, w, -w), F.group_norm(x[:, :, 0], 3, w).softmax(-1)), x, weight)


@pytest.mark.parametrize("layout", [torch.clone, channels_last])
def test_large_windows_that_tile_the_image_are_a_reduction(compiler, layout):
    x = layout(torch.randn(2, 3, 16, 24, device=compiler.device).half())
    check(compiler, lambda x: F.avg_pool2d(x, (16, 8)) + F.adaptive_max_pool2d(x, 1), x)
    assert "stencil" not in compiler.kernels()


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.Conv2d(16, 8, 1), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 16, 1))
        steps = [step for each in layers for step in (each, nn.BatchNorm2d(each.out_channels), nn.ReLU())]
        self.branch = nn.Sequential(*steps[:-1])

    def forward(self, x):
        return (self.branch(x) + x).relu()


@pytest.mark.filterwarnings("ignore:opfuse leaves")
def test_a_resnet_runs_channels_last_between_the_convolutions_that_stay_in_torch(compiler):
    stem = nn.Conv2d(3, 16, 7, 2, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, Bottleneck(), nn.Upsample(scale_factor=2), Bottleneck(), nn.AdaptiveAvgPool2d(1))
    x = torch.randn(2, 3, 20, 20, device=compiler.device, dtype=torch.bfloat16)
    check(compiler, model.to(x).eval(), x, strict=False)
    for program in compiler.programs:
        transposes = [op for op in program.module.walk() if op.name == "opf.transpose" and len(op.perm) == 4]
        readers = {use.operation.name for op in transposes if op.x.owner is not op.parent for use in op.result.uses}
        assert readers <= {"kernel.reduce"}, "a computed tensor is transposed, and not just for a reduction to read"


@pytest.mark.filterwarnings("ignore:opfuse leaves")
def test_torch_gets_the_traced_strides_of_a_value_that_programs_pass_channels_last(compiler):
    def function(x, weight):
        y = F.conv2d(x.relu(), weight, padding=1).relu()
        ungrouped = F.conv1d(y.view(2, 8, 36), weight[:, :, 0])
        return y, ungrouped, F.conv2d(y, weight).as_strided((4,), (3,))

    x, weight = (torch.randn(shape, device=compiler.device).half() for shape in ((2, 8, 6, 6), (8, 8, 3, 3)))
    check(compiler, function, x, weight / 8, strict=False)


@pytest.mark.parametrize("channels, has_linear, is_large", [(256, False, True), (8, False, False), (256, True, False)])
def test_only_large_convolutions_follow_cudnns_setting_for_tf32(channels, has_linear, is_large):
    from opfuse.frontends.torch.convolutions import are_large_convolutions

    def function(x, weight):
        y = F.conv2d(x, weight)
        return y.flatten(1) @ y.flatten(1).T if has_linear else y

    inputs = (torch.empty(shape, device="meta") for shape in ((1024, channels, 32, 32), (256, channels, 1, 1)))
    nodes = torch.fx.experimental.proxy_tensor.make_fx(function, tracing_mode="fake")(*inputs).graph.nodes
    products = [
        node for node in nodes if node.target in (torch.ops.aten.convolution.default, torch.ops.aten.mm.default)
    ]
    assert are_large_convolutions(products) == is_large


RESAMPLINGS = {
    "nearest": (lambda x: F.interpolate(x, scale_factor=(2, 1.7)), (3, 17, 9, 11)),
    "bilinear": (lambda x: F.interpolate(x, (23, 31), mode="bilinear"), (3, 17, 9, 11)),
    "long linear": (lambda x: F.interpolate(x, scale_factor=2, mode="linear"), (1, 17, 2500)),
    "uneven means": (lambda x: F.adaptive_avg_pool2d(x, 7), (3, 17, 8, 16)),
    "uneven maxima": (lambda x: F.adaptive_max_pool2d(x, (7, 5)), (3, 17, 9, 11)),
}


@pytest.mark.parametrize("name", RESAMPLINGS)
def test_a_resampling_is_one_kernel(compiler, name):
    function, shape = RESAMPLINGS[name]
    x = torch.randn(shape, device=compiler.device)
    for given in (x.bfloat16(), channels_last(x) if x.ndim == 4 else x):
        check(compiler, function, given, dynamic=False)
        assert compiler.kernels().total() == 1
