"""What holds for every sample program, with no GPU."""

import re
from collections import Counter

import pytest

import opfuse
from opfuse.passes.registry import PASSES
from opfuse.text.module import to_text
from tests.programs import CASES, kernels_of

each_case = pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)


@each_case
def test_it_has_the_kernels_that_its_header_lists(case):
    text = case.read_text()
    listed, found = Counter(re.search(r"// kernels:(.*)", text)[1].split()), Counter(kernels_of(text))
    assert found >= listed if listed.pop("...", 0) else found == listed


@each_case
@pytest.mark.sampled
def test_every_level_prints_and_parses_back(case):
    module = opfuse.load(case)
    for pipeline in ["", "to-kernels", "to-cuda"]:
        opfuse.Pipeline(pipeline, check_each=pipeline == "to-kernels").run(module)
        assert str(opfuse.parse(str(module))) == str(module)
        assert str(opfuse.parse(to_text(module, generic=True, locations=True))) == str(module)


@each_case
def test_each_pass_runs_alone_and_twice_changes_nothing(case):
    for name in [*(PASSES.keys() - {"lower-to-cuda", "lower-to-webgpu"}), "to-kernels", "to-cuda"]:
        module = opfuse.load(case)
        opfuse.Pipeline(name).run(module)
        once = str(module)
        opfuse.Pipeline(name).run(module)
        assert str(module) == once, name
