import pytest

import opfuse
from opfuse.program import entry_function
from opfuse.runtime.signature import Signature
from tests.programs import random
from tests.random_programs import random_program


def runnable_program(seed):
    """The first from this seed on whose sizes agree, and its arguments."""
    for attempt in range(1000 * seed, 1000 * seed + 1000):
        text, shapes = random_program(attempt)
        try:
            Signature(entry_function(opfuse.parse(text))).check_sizes(shapes)
        except opfuse.OpfuseError:
            continue
        return text, [random("x".join([*map(str, shape), "f32"]), number) for number, shape in enumerate(shapes)]
    raise AssertionError("no program fits its arguments")


@pytest.mark.parametrize("seed", [*range(40), *range(100, 115)])
def test_fused_equals_unfused(run, seed):
    text, arguments = runnable_program(seed)
    run.check_text(text, *arguments)


@pytest.mark.parametrize("seed", [*range(40, 140), 5063, 5069])
def test_fusion_is_idempotent_and_every_level_parses_back(seed):
    module = opfuse.parse(runnable_program(seed)[0])
    for pipeline in ("to-kernels", "to-cuda"):
        opfuse.Pipeline(pipeline).run(module)
        once = str(module)
        assert str(opfuse.parse(once)) == once
        opfuse.Pipeline(pipeline).run(module)
        assert str(module) == once
