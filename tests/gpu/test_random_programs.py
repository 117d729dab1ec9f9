"""Properties of every program. OPFUSE_TEST_EXAMPLES and OPFUSE_TEST_SEEDS ask for a longer search."""

import copy
import os
import re
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, seed, settings

import opfuse
from opfuse.backends.base.device_info import DeviceInfo
from opfuse.backends.base.planner import Planner
from opfuse.backends.base.views import Layout, contiguous_strides
from opfuse.backends.cuda.driver.nvrtc import compile_variants
from opfuse.backends.cuda.families import CUDA_KERNELS
from opfuse.dialects.donation import is_donated
from opfuse.dialects.opf import OPF
from opfuse.passes.registry import ONE_KERNEL_EACH, PASSES
from opfuse.program import entry_function
from opfuse.reference.compare import compare, tolerance_of
from opfuse.reference.inputs import argument_names
from opfuse.reference.interpreter import interpret
from opfuse.text.module import to_text
from tests.plan_memory import check_memory
from tests.programs import as_tuple
from tests.random_programs import program_from, programs

EXAMPLES = int(os.environ.get("OPFUSE_TEST_EXAMPLES", 0))
FIRST, _, LAST = os.environ.get("OPFUSE_TEST_SEEDS", "0").partition("-")
seeds = pytest.mark.parametrize("number", range(int(FIRST), int(LAST or FIRST) + 1))


def search(check, number, examples):
    """A long search does not shrink what it finds: that takes minutes for each."""
    phases = [Phase.generate] if EXAMPLES else [Phase.generate, Phase.shrink]
    options = settings(
        max_examples=EXAMPLES or examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        phases=phases,
    )
    seed(number)(options(given(programs())(check)))()


def exact(module, case):
    return interpret(entry_function(module), case.arguments, exact=True)


def plan_for(module, case, target="sm_90a"):
    layouts = [x if isinstance(x, int) else Layout(x.shape, contiguous_strides(x.shape)) for x in case.arguments]
    return Planner(entry_function(module), CUDA_KERNELS).plan(layouts, DeviceInfo(target))


def returning_everything(module):
    function = entry_function(module := module.clone())
    function.get_return_op().operands = [result for op in function.body.block.ops for result in op.results]
    return module


def cancels(module, case):
    """Whether any value holds only f64's noise where it should be 0. The inputs are of size 1."""
    values = (each for each in exact(returning_everything(module), case) if each.dtype.kind == "f")
    return any(((abs(each) > 0) & (abs(each) < 1e-13)).any() for each in values)


def is_well_conditioned(module, case):
    """Whether every value, rounded as the types say, stays well within the bound: none cancels or overflows."""
    module = returning_everything(module)
    rounded = interpret(entry_function(module), case.arguments)
    return compare(rounded, exact(module, case), tolerance_of(module) / 3).mismatch is None


def run_twice(passes, module):
    opfuse.Pipeline(passes).run(module)
    once = str(module)
    opfuse.Pipeline(passes).run(module)
    assert str(module) == once, f"{passes} is not idempotent"
    return once


@seeds
def test_fusion_keeps_values_is_idempotent_and_parses_back(number):
    def check(case):
        module = opfuse.parse(case.text)
        expected, tolerance = exact(module, case), tolerance_of(module)
        assert str(module) == case.text == str(opfuse.parse(to_text(module, generic=True)))
        alone = [name for name in PASSES if not name.startswith("lower-to-")]
        run_twice(alone[len(case.text) % len(alone)], module.clone())
        fused = run_twice("to-kernels", module)
        module = opfuse.parse(fused)
        assert str(module) == fused
        mismatch = compare(exact(module, case), expected, tolerance).mismatch
        assert mismatch is None or cancels(opfuse.parse(case.text), case), mismatch
        lowered = run_twice("to-cuda", module)
        module = opfuse.parse(lowered)
        assert str(module) == lowered
        assert [view.shape for view in plan_for(module, case).results] == [each.shape for each in expected]

    search(check, number, 80)


def laid_out(x, pick):
    """The same values, in memory that is contiguous, transposed, reversed, or every other element."""
    if isinstance(x, int) or x.ndim == 0:
        return x if isinstance(x, int) else x.copy()
    return pick.choice([x.copy(), x.copy(), x.copy("F"), x[::-1].copy()[::-1], np.repeat(x, 2, -1)[..., 1::2]])


def check_plan(case):
    pick = Random(case.text)
    arguments = [laid_out(x, pick) for x in case.arguments]
    check_memory(case.text, arguments, pick.choice(["to-kernels", "to-kernels", ONE_KERNEL_EACH]))


@seeds
def test_no_kernel_reads_stale_memory_or_races_with_itself(number):
    search(check_plan, number, 80)


def check_constants(case):
    module, pick = opfuse.parse(case.text), Random(case.text)
    given = dict(zip(argument_names(function := entry_function(module)), case.arguments, strict=True))
    names = [name for name, x in zip(given, function.args, strict=True) if not is_donated(x) and pick.random() < 0.7]
    expected = opfuse.compile(module, target="cpu")(**copy.deepcopy(given))
    constants = {name: given.pop(name) for name in names}
    program = opfuse.compile(module, target="cpu", constants=constants)
    for _ in range(2):
        results = program(**copy.deepcopy(given))
        mismatch = compare(as_tuple(results), as_tuple(expected), tolerance_of(module)).mismatch
        assert mismatch is None or not is_well_conditioned(module, case), mismatch


@seeds
def test_any_arguments_may_be_constants(number):
    search(check_constants, number, 25)


@seeds
def test_the_cuda_compiles(number):
    pytest.importorskip("cupy", reason="needs the cuda12 or cuda13 extra")

    def check(case):
        module, target = opfuse.parse(case.text), ("sm_90a", "sm_80")[len(case.text) % 2]
        opfuse.Pipeline("to-cuda", target=target).run(module)
        built = compile_variants((launch.variant for launch in plan_for(module, case, target).launches), target)
        assert all(binary.contents.startswith(b"\x7fELF") for binary in built.values())

    search(check, number, 6)


def check_values(run, case):
    assume(is_well_conditioned(opfuse.parse(case.text), case))
    run.check_text(case.text, *(x if isinstance(x, int) else x.copy() for x in case.arguments))


@seeds
def test_the_gpu_equals_the_interpreter(gpu, number):
    search(lambda case: check_values(gpu, case), number + 1000 * (gpu.target == "sm_80"), 12)


@seeds
def test_webgpu_equals_the_interpreter(webgpu, number):
    search(lambda case: check_values(webgpu, case), number + 2000, 8)


def test_the_programs_cover_the_dialect():
    seen = {
        name for number in range(450) for name in re.findall(r"opf\.\w+", program_from(Random(number).randint).text)
    }
    assert {op.name for op in OPF.operations} - seen == set()
