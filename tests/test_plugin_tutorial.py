"""The tutorial's second part, run from start to end in a copy of its folder, with the plug-in really installed."""

import importlib.util
import os
import shutil

import pytest

from tests.plugins import RECURRENCE
from tests.programs import ROOT
from tests.test_docs import assert_session_runs, blocks

PAGE = ROOT / "docs" / "tutorial-plugin.md"


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["torch", "cupy"])), reason="needs torch, and NVRTC")
def test_commands_print_what_the_page_shows(tmp_path):
    folder, site = shutil.copytree(RECURRENCE, tmp_path / "recurrence"), str(tmp_path / "site")
    offline = {
        "PIP_TARGET": site,
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",
    }  # pip reads 0 as "do not isolate"
    path = {"PYTHONPATH": os.pathsep.join([site, *filter(None, [os.environ.get("PYTHONPATH")])])}
    for session in blocks("console", [PAGE]):
        assert_session_runs(session.values[0], folder, offline | path)


def test_the_page_shows_the_files_as_they_are():
    package = RECURRENCE / "opfuse_recurrence"
    shown = [
        RECURRENCE / "gated.mlir",
        *(package / name for name in ["__init__.py", "recurrence.cu", "recurrence.rules"]),
    ]
    assert [path.name for path in shown if path.read_text() not in PAGE.read_text()] == []
