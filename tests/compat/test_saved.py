"""Saved programs of each format. These files are never written again."""

from pathlib import Path

import numpy as np
import pytest

import opfuse

SAVED = Path(__file__).parent / "saved"


def test_format_1(run):
    """It was saved as x * w - y, with x donated, w a constant, and a rule that turns the subtraction into a sum."""
    program = opfuse.load_program(SAVED / "format_1.opfuse", target=run.target)
    x, y = np.full((3, 4), 2, np.float32), np.ones((3, 4), np.float32)
    assert program(x, y=y).tolist() == x.tolist() == [[3, 5, 7, 9]] * 3
    with pytest.raises(opfuse.OpfuseError, match=r"<string>:4:\d+: error: expected dimension 0"):
        program(x, y[:2])
