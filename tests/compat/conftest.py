import sys
import warnings
from functools import partial
from typing import NamedTuple

import pytest

import opfuse

from .support import RESIDUAL, console_script


class Outcome(NamedTuple):
    out: str
    err: str


@pytest.fixture
def command(monkeypatch, capfd, tmp_path):
    """Returns a function that runs a console script in this process, checks its exit status and returns its output."""
    monkeypatch.chdir(tmp_path)

    def call(name, *words, stdin="", status=0):
        (tmp_path / "stdin").write_text(stdin)
        capfd.readouterr()
        with open(tmp_path / "stdin") as stream, monkeypatch.context() as patch:
            patch.setattr(sys, "argv", [name, *map(str, words)])
            patch.setattr(sys, "stdin", stream)
            try:
                returned = console_script(name).load()()
            except SystemExit as stop:
                returned = stop.code
        outcome = Outcome(*capfd.readouterr())
        assert (returned or 0) == status, outcome.err
        return outcome

    return call


@pytest.fixture
def opfuse_opt(command):
    return partial(command, "opfuse-opt")


@pytest.fixture
def opfuse_run(command):
    return partial(command, "opfuse-run")


@pytest.fixture(scope="session")
def usable_targets():
    """Returns the targets that run here, judged by the one that "auto" picks."""
    with warnings.catch_warnings(action="ignore"):
        best = opfuse.compile(RESIDUAL).target
    return {"cpu", "auto", *{"sm_90a": ["cuda", "sm_80", "sm_90a"], "sm_80": ["cuda", "sm_80"]}.get(best, [])}


@pytest.fixture(params=["cpu", "sm_80", "sm_90a"])
def target(request, usable_targets):
    if request.param not in usable_targets:
        pytest.skip(f"needs a GPU that runs {request.param}")
    return request.param
