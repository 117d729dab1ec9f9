import pytest

from tests.programs import CASES, default_arguments


@pytest.mark.parametrize("pipeline", ["to-kernels", ""])
@pytest.mark.parametrize("case", CASES, ids=lambda path: path.stem)
def test_case_matches_the_reference(run, case, pipeline):
    text = case.read_text()
    run.check_text(text, *default_arguments(text), pipeline=pipeline)
