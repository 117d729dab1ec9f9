"""extend.torch_op: plug-ins translate custom ops and ATen's."""

import numpy as np
import pytest

import opfuse
from opfuse import build, extend

torch = pytest.importorskip("torch")


@torch.library.custom_op("ssm::recurrence", mutates_args=())
def recurrence(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    h, steps = 0, []
    for t in range(b.shape[-2]):
        steps.append(h := a[..., t, :] * h + b[..., t, :])
    return torch.stack(steps, -2)


recurrence.register_fake(lambda a, b: torch.empty_like(b))


def test_a_custom_op_joins_the_program(compiler, plugins):
    def model(a, b, gate):
        return recurrence(a, b) * torch.nn.functional.silu(gate)

    compiled = compiler(model, dynamic=True)
    for shape in [(2, 9, 5), (3, 20, 40)]:
        given = [torch.rand(shape, device=compiler.device) for _ in range(3)]
        torch.testing.assert_close(compiled(*given), model(*given))
    assert compiler.kernels() == {"plugin": 1} and len(compiler.programs) == 1


def test_an_aten_op_that_torch_would_decompose(compiler, no_plugins_left):
    x = torch.randn(4, 8, device=compiler.device)
    compiler(torch.nn.functional.mish, strict=False)(x)  # a later plug-in must still be heard
    extend.add_elementwise("mylib.mish", arity=1, numpy=lambda x: x * np.tanh(np.logaddexp(0, x)), cuda=MISH)
    extend.torch_op("aten.mish")(lambda x: build.op("mylib.mish", x))
    torch.compiler.reset()
    torch.testing.assert_close(compiler(torch.nn.functional.mish)(x), torch.nn.functional.mish(x))
    assert "mylib.mish" in str(compiler.programs[-1].module)


MISH = "{0} * tanh(log1p(exp({0})))"


def test_defaults_are_filled_in_and_a_declined_call_keeps_its_translation(no_plugins_left):
    @extend.torch_op("aten.cumsum")
    def cumsum(x, dim, dtype=None):
        return build.neg(build.cumsum(build.neg(x), axis=dim)) if dim == 0 else NotImplemented

    seen = []
    extend.torch_op("aten.leaky_relu.default")(lambda x, slope: seen.append(slope) or build.max(x, build.mul(x, slope)))
    module, _ = opfuse.from_torch(lambda x: torch.nn.functional.leaky_relu(x.cumsum(0).cumsum(1)), [torch.ones(2, 3)])
    assert (str(module).count("opf.neg"), str(module).count("opf.cumsum"), seen) == (2, 2, [0.01])


@pytest.mark.parametrize(
    "translate, message",
    [
        (lambda x: build.transpose(x, perm=[1, 0]), r"to give f32\[2, 3\], got tensor<3x2xf32>"),
        (lambda x: None, r"to give f32\[2, 3\], got None"),
        (lambda x: build.matmul(x, x), r"failed at .*test_torch_plugins.py:\d+:\d+: 'opf.matmul' expected"),
        (lambda x: 1 / 0, r"raised ZeroDivisionError at .*test_torch_plugins.py:\d+"),
    ],
)
def test_a_wrong_translation_is_an_error_in_the_model(translate, message, no_plugins_left):
    extend.torch_op("aten::tanh")(translate)
    with pytest.raises(opfuse.OpfuseError, match=f"translation of aten.tanh.default {message}"):
        opfuse.from_torch(lambda x: x.tanh(), [torch.ones(2, 3)])


def test_a_misspelt_aten_op_is_reported(no_plugins_left):
    extend.torch_op("aten.tanhh")(build.tanh)
    with pytest.warns(UserWarning, match="aten.tanhh, which torch lacks"):
        opfuse.from_torch(lambda x: x.tanh(), [torch.ones(2)])


def test_several_results_and_a_dynamic_size(compiler, no_plugins_left):
    @torch.library.custom_op("test::ends", mutates_args=())
    def ends(x: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return x[:count].clone(), x[:1].clone()

    ends.register_fake(lambda x, count: (x.new_empty(count), x.new_empty(1)))
    extend.torch_op("test::ends")(
        lambda x, n: (build.slice(x, axis=0, start=0, stop=n), build.slice(x, axis=0, stop=1))
    )
    x = torch.arange(9.0, device=compiler.device)
    torch.testing.assert_close(compiler(lambda x: ends(x, len(x) // 2), dynamic=True)(x), (x[:4], x[:1]))
