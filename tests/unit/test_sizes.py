"""Sizes that are worked out in many steps."""

import numpy as np
import pytest

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.program import entry_function
from tests.programs import trace


def planned_shapes(text, *arguments):
    opfuse.Pipeline("to-cuda").run(module := opfuse.parse(text))
    plan = Planner(entry_function(opfuse.parse(str(module))), CUDA_KERNELS).plan(arguments, DeviceInfo())
    return [view.shape for view in plan.results]


def iota_after(step, count):
    steps = "".join(f"%n{i + 1} = {step.format(f'%n{i}')} : index\n" for i in range(count))
    return f"""func.func @main(%n0: index, %m: index) -> tensor<?xi32> {{
      {steps} %r = opf.iota %n{count} {{axis = 0}} : (index) -> tensor<?xi32>
      return %r : tensor<?xi32>
    }}"""


def test_a_long_chain_of_slices_of_an_unknown_size():
    def body(ops, x):
        for _ in range(300):
            x = ops.slice(x, axis=0, start=1)
        return ops.neg(x)

    text = trace(body, "?xi32")
    assert opfuse.compile(text, target="cpu")(np.arange(302, dtype=np.int32)).tolist() == [-300, -301]
    assert planned_shapes(text, Layout((302,), (1,))) == [(2,)]


@pytest.mark.parametrize(
    "step, count, arguments, length",
    [
        ("arith.minsi {0}, %m", 400, (9, 5), 5),
        ("arith.muli {0}, {0}", 40, (-1, 0), 1),
        ("arith.muli {0}, %m", 200, (3, -1), 3),
    ],
)
def test_long_arithmetic(step, count, arguments, length):
    text = iota_after(step, count)
    assert len(opfuse.compile(text, target="cpu")(*arguments)) == length
    assert planned_shapes(text, *arguments) == [(length,)]


@pytest.mark.parametrize("start", ["%n0, %n0", "%three, %three"])
def test_a_size_that_is_squared_until_it_overflows_is_refused(start):
    text = iota_after("arith.muli {0}, {0}", 40).replace("%n0, %n0", start)
    text = text.replace("%n1 =", "%three = arith.constant 3 : index\n%n1 =")
    with pytest.raises(opfuse.OpfuseError, match="64 bits"):
        opfuse.compile(text, target="cpu")(3, 0)
    with pytest.raises(opfuse.OpfuseError, match="64 bits"):
        planned_shapes(text, 3, 0)


def test_the_sum_of_many_sizes():
    text = trace(lambda ops, *parts: ops.concat(*parts, axis=0), *["?xi8"] * 600)
    assert planned_shapes(text, *[Layout((2,), (1,))] * 600) == [(1200,)]


def test_a_constant_index_must_fit():
    with pytest.raises(
        opfuse.OpfuseError, match=r"1:21: error: 'arith\.constant' expected an index that fits in 64 bits"
    ):
        opfuse.parse(f"func.func @main() {{ %n = arith.constant {2**63} : index\n return }}")
