import pytest

import opfuse
from tests.programs import CASES, default_arguments

CPU_ONLY = ("paged_", "sort_", "sample_")


@pytest.mark.parametrize("pipeline", ["to-kernels", ""])
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_case_matches_the_reference(run, case, pipeline):
    text = case.read_text()
    if run.target != "cpu" and case.stem.startswith(CPU_ONLY):
        with pytest.raises(opfuse.OpfuseError, match="not yet on this target"):
            run.compile(text, pipeline=pipeline)
    else:
        run.check_text(text, *default_arguments(text), pipeline=pipeline)
