"""The manual's examples run, and its lists are complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import opfuse
from opfuse.cli import opt_main, reduce_main, run_main
from opfuse.dialects.opf import OPF
from opfuse.passes.registry import PASSES
from opfuse.rules import predicates
from opfuse.rules.vocabulary import PREDICATES
from tests.programs import ROOT
from tests.targets import use_webgpu

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "examples" / "tutorial"


def blocks(language, pages=PAGES):
    found = [(page, re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)) for page in pages]
    return [
        pytest.param(text, id=f"{page.stem}-{number}") for page, texts in found for number, text in enumerate(texts)
    ]


def words(page):
    return set(re.findall(r"[\w-]+", (ROOT / "docs" / page).read_text()))


def assert_session_runs(session, folder, variables=()):
    environment = (
        os.environ | dict(variables) | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    )
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.M):
        done = subprocess.run(
            f"{command} 2>&1", shell=True, cwd=folder, env=environment, capture_output=True, text=True
        )
        assert re.fullmatch(re.escape(shown).replace(r"\.\.\.", ".*"), done.stdout, re.S), done.stdout
        assert done.returncode == ("error:" in shown)


@pytest.mark.parametrize("session", blocks("console", [ROOT / "docs" / "tutorial.md", ROOT / "docs" / "interface.md"]))
def test_commands_print_what_the_page_shows(session):
    assert_session_runs(session, ROOT if "examples/" in session else TUTORIAL)


def test_the_tutorial_shows_its_files_as_they_are():
    page = (ROOT / "docs" / "tutorial.md").read_text()
    assert [
        path.name for path in [*TUTORIAL.glob("*.mlir"), *TUTORIAL.glob("*.rules")] if path.read_text() not in page
    ] == []


@pytest.mark.parametrize("script", blocks("python"))
def test_python_examples_run(script, monkeypatch):
    if '"webgpu"' in script:
        use_webgpu(monkeypatch)
    if (model := "HuggingFaceTB/SmolLM2-135M-Instruct") in script:  # the interpreter needs a smaller job
        from tests.frontends.decoders import downloaded

        script = script.replace(model, downloaded("distilbert/distilgpt2")).replace("_tokens=40", "_tokens=2")
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True)


@pytest.mark.parametrize("text", blocks("mlir", PAGES[1:]))
def test_programs_parse(text):
    assert "func.func" in str(opfuse.parse(text))


@pytest.mark.parametrize("text", blocks("rules"))
def test_rules_load(text):
    assert opfuse.pipeline.load_rules(text)


def test_the_readme_shows_what_fusion_gives_today():
    before, after = (block.values[0] for block in blocks("mlir", PAGES[:1]))
    module = opfuse.parse(before)
    opfuse.Pipeline("to-kernels").run(module)
    assert " ".join(after.split()) in " ".join(str(module).split())
    picture = opfuse.compile(ROOT / "examples" / "decoder_layer.mlir", target="cpu")._repr_svg_()
    assert (ROOT / "docs" / "decoder_layer.svg").read_text() == picture


def test_the_public_surface_is_listed():
    flags = {flag for command in (opt_main, reduce_main, run_main) for flag in command._parser()._option_string_actions}
    assert {flag for flag in flags if not flag.startswith("--mlir-")} - {"-h"} <= words("interface.md")
    assert set(opfuse.__all__) <= words("interface.md") and set(opfuse.extend.__all__) <= words("extending.md")
    assert {op.name.removeprefix("opf.") for op in OPF.operations} <= words("dialect.md")
    assert set(PASSES) <= words("passes.md")
    assert {name for name, each in PREDICATES.items() if each.__module__ == predicates.__name__} <= words("rules.md")
