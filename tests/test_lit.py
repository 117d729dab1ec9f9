"""Runs each lit test, so that pytest alone runs everything."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parent / "lit"
TESTS = sorted(path for suffix in ("mlir", "test") for path in SUITE.rglob(f"*.{suffix}") if "Inputs" not in path.parts)


@pytest.mark.parametrize("test", TESTS, ids=lambda path: str(path.relative_to(SUITE)))
def test_lit(test, tmp_path):
    command = [Path(sys.executable).with_name("lit"), "--verbose", test]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"OPFUSE_LIT_OUTPUT": str(tmp_path)}
    )
    assert done.returncode == 0 and "Passed: 1" in " ".join(done.stdout.split()), done.stdout + done.stderr
