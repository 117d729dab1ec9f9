"""Saved and pickled programs, and the cache of finished programs."""

import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path
from random import Random
from unittest.mock import Mock

import numpy as np
import pytest
from xdsl.passes import ModulePass

import opfuse
from opfuse import archive, compilation, extend, recipe
from opfuse.backends.base import variant_search
from opfuse.backends.cuda.driver import launcher, nvrtc
from opfuse.text import bytecode
from opfuse.text.module import to_text
from tests.programs import ROOT, random, trace

SCALED = """
func.func @scaled(%x: tensor<?x8xf32> {opf.donate}, %w: tensor<8xbf16>, %y: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %wide = opf.cast %w : (tensor<8xbf16>) -> tensor<8xf32>
  %scale = opf.exp %wide : (tensor<8xf32>) -> tensor<8xf32>
  %scaled = opf.mul %x, %scale : (tensor<?x8xf32>, tensor<8xf32>) -> tensor<?x8xf32>
  %out = opf.sub %scaled, %y : (tensor<?x8xf32>, tensor<?x8xf32>) -> tensor<?x8xf32>
  return %out : tensor<?x8xf32>
}"""
SUB_IS_ADD = "rule sub_is_add {\n  match y = sub(a, b)\n  emit add(a, b)\n}"  # wrong, so that its effect shows
W = random("8xbf16")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path / "cache"))
    for module in (recipe, archive):  # other tests leave passes and predicates behind
        monkeypatch.setattr(module, "EXTENSIONS", [])


@pytest.fixture
def compilations(monkeypatch):
    monkeypatch.setattr(compilation, "Compilation", spy := Mock(wraps=compilation.Compilation))
    return spy


def scaled(**options):
    return opfuse.compile(SCALED, **{"target": "cpu", "constants": {"w": W}, **options})


def assert_scales(program, sign=-1):
    x, y = random("5x8xf32"), random("5x8xf32") + 1
    expected = x * np.exp(W.astype(np.float32)) + sign * y
    assert program(y=y, x=x) is x
    np.testing.assert_allclose(x, expected, rtol=1e-5, atol=1e-6)
    with pytest.raises(opfuse.OpfuseError, match=r"<string>:6:\d+: error: expected dimension 0 of operand 1 to be eq"):
        program(x, y[:2])


def rewritten(path, change):
    """Changes the manifest of a saved program, and keeps the checksums right."""
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | change)
    with zipfile.ZipFile(path, "w") as new:
        for name, contents in members.items():
            new.writestr(name, contents)
    return path


@pytest.mark.parametrize("passes", ["", "to-kernels", "to-cuda"])
@pytest.mark.parametrize("name", ["decoder_layer", "residual"])
def test_bytecode_gives_the_module_back(name, passes):
    opfuse.Pipeline(passes).run(module := opfuse.load(ROOT / "examples" / f"{name}.mlir"))
    decoded = bytecode.decode(encoded := bytecode.encode(module))
    assert to_text(decoded, locations=True) == to_text(module, locations=True)
    assert decoded.is_structurally_equivalent(module) and bytecode.encode(decoded) == encoded


def test_bytecode_tells_apart_numbers_that_compare_equal():
    texts = [trace(lambda ops, x, c=c: ops.add(x, ops.constant(c, "f32")), "f32") for c in (0.0, -0.0)]
    assert len({bytecode.encode(opfuse.parse(text)) for text in texts}) == 2


@pytest.mark.parametrize("form", [str, opfuse.parse])
def test_a_second_compile_runs_no_pass(compilations, form):
    first = opfuse.compile(form(SCALED), target="cpu", constants={"w": 2 * W})
    count, second = compilations.call_count, opfuse.compile(form(SCALED), target="cpu", constants={"w": W})
    assert compilations.call_count == count and str(second.module) == str(first.module)
    assert_scales(second)
    with pytest.raises(opfuse.OpfuseError, match=r"%out = opf.sub"):
        second(random("2x8xf32"), random("3x8xf32"))


def test_whatever_changes_the_code_misses_the_cache(tmp_path, monkeypatch, no_plugins_left):
    assert_scales(scaled())
    assert scaled(pipeline="").module.is_structurally_equivalent(scaled(pipeline="cse").module)
    assert "kernel." not in str(scaled(pipeline="").module) and "%w:" in str(scaled(constants={}).module)
    assert_scales(opfuse.compile(SCALED.replace("opf.sub", "opf.add"), target="cpu", constants={"w": W}), sign=1)
    rules = tmp_path / "my.rules"
    for text, sign in [("", -1), (SUB_IS_ADD, 1)]:
        rules.write_text(text)
        assert_scales(scaled(rules=rules), sign)
        assert_scales(scaled(pipeline=f'apply-rules{{file="{rules}"}}'), sign)
    monkeypatch.setattr(extend, "EXTENSIONS", recipe.EXTENSIONS)
    extend.add_rules(SUB_IS_ADD)
    assert_scales(scaled(), sign=1)


def test_remarks_are_given_at_every_compile():
    remarks = [[], []]
    for own in remarks:
        scaled(pipeline=opfuse.Pipeline(remarks=own.append))
    assert remarks[0] and remarks[0] == remarks[1]


@pytest.mark.parametrize("is_same_build", [True, False])
def test_a_saved_program_keeps_its_rules_and_constants(tmp_path, monkeypatch, compilations, is_same_build):
    scaled(rules=SUB_IS_ADD).save(path := tmp_path / "scaled.opfuse")
    monkeypatch.setenv("OPFUSE_CACHE_DIR", str(tmp_path / "other"))
    compilations.reset_mock()
    program = opfuse.load_program(path if is_same_build else rewritten(path, {"build": "another"}))
    assert program.target == "cpu" and compilations.called != is_same_build
    assert_scales(program, sign=1)
    program.save(path)
    assert_scales(opfuse.load_program(str(path)), sign=1)


def test_loading_imports_no_pass_and_no_torch(tmp_path):
    scaled().save(path := tmp_path / "scaled.opfuse")
    script = "import sys, opfuse; opfuse.load_program(sys.argv[1]); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", script, path], check=True, capture_output=True, text=True).stdout
    assert "opfuse.program" in imported and not {"torch", "opfuse.passes", "lark"} & set(imported.split())
    assert not {"opfuse.backends.webgpu.families", "opfuse.backends.cuda.kernels.scan"} & set(imported.split())


def test_a_pickled_program_is_still_checked():
    text = trace(lambda ops, x, at: ops.take(x, at, axis=0), "4xf32", "?xi32")
    program = pickle.loads(pickle.dumps(opfuse.compile(text, target="cpu", checked=True)))
    assert program(np.arange(4, dtype=np.float32), [3, 1]).tolist() == [3, 1]
    with pytest.raises(opfuse.OpfuseError, match=r"expected indices\[0\] to be from 0 to 3, got 4"):
        program(np.arange(4, dtype=np.float32), [4])
    assert_scales(pickle.loads(pickle.dumps(scaled())))


def test_damage_is_an_error_or_harmless(tmp_path):
    scaled(rules=SUB_IS_ADD).save(path := tmp_path / "scaled.opfuse")
    whole, pick, refused = path.read_bytes(), Random(0), 0
    for turn in range(200):
        at = pick.randrange(len(whole))
        path.write_bytes(whole[:at] + (bytes([whole[at] ^ 1 << turn % 8]) + whole[at + 1 :] if turn % 10 else b""))
        try:
            program = opfuse.load_program(path)
        except opfuse.OpfuseError as error:
            assert "scaled.opfuse is damaged, or is not a saved opfuse program: " in str(error)
            refused += 1
        else:  # such as a member's date
            assert_scales(program, sign=1)
    assert refused > 150


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": 2, "release": "9.0"}, "has format 2, from opfuse 9.0, and this release reads format 1"),
        ({"entry": 3}, "is damaged.*'entry', of type str"),
        ({"rules": ["missing"]}, "is damaged.*no item named 'missing'"),
        ({"constants": {"w": {"element": "bf16", "shape": [1 << 40], "file": "constants/0.bin"}}}, "does not hold"),
    ],
)
def test_a_wrong_manifest_is_refused(tmp_path, change, message):
    scaled().save(path := tmp_path / "scaled.opfuse")
    with pytest.raises(opfuse.OpfuseError, match=message):
        opfuse.load_program(rewritten(path, change))


def test_paths_that_cannot_be_used_are_errors(tmp_path):
    for action, path, message in [
        (opfuse.load_program, tmp_path / "missing", "cannot read .*missing: No such file"),
        (opfuse.load_program, ROOT / "examples" / "residual.mlir", "is not a saved opfuse program"),
        (opfuse.load_program, 3, "expected a file's path, got 3"),
        (scaled().save, tmp_path / "missing" / "file", "cannot write .*file: No such file"),
    ]:
        with pytest.raises(opfuse.OpfuseError, match=message):
            action(path)


def test_a_pass_that_another_process_would_lack_is_refused(tmp_path):
    class Mine(ModulePass):
        name, apply = "mine", lambda *_: None

    with pytest.raises(opfuse.OpfuseError, match=r"register its passes with opfuse\.extend\.add_pass"):
        scaled(pipeline=[Mine(), "to-kernels"]).save(tmp_path / "file")
    assert not list(tmp_path.glob("*file*")) + list(tmp_path.glob(".*"))


@pytest.fixture
def fake_nvrtc(stand_in, monkeypatch):
    """Returns the mock that builds kernels. The stand-in takes a cubin to be the size of its parameters."""
    build = Mock(side_effect=lambda source, _: nvrtc.Binary(source.rpartition(" ")[2].strip(")\n").encode(), ""))
    monkeypatch.setattr(nvrtc, "compile_source", build)
    monkeypatch.setattr(nvrtc, "_shipped", {})
    monkeypatch.setattr(nvrtc, "driver_major_version", lambda: 13)
    monkeypatch.setattr(launcher, "compile_variants", nvrtc.compile_variants)
    monkeypatch.setattr("cuda.bindings.driver.cuModuleLoadData", lambda size: (0, int(size)))
    stand_in.cupy.cuda.nvrtc.getVersion.return_value = (13, 0)
    return build


def test_a_loaded_program_builds_no_kernel_for_any_size(stand_in, fake_nvrtc, tmp_path, monkeypatch):
    def layer(ops, x, w, bias):
        return ops.softmax(ops.add(ops.matmul(x, w), bias), axis=1)

    monkeypatch.setattr(variant_search, "_SMALL", 40)
    constants = {"arg1": random("256x384xf16")}
    text = trace(layer, "?x256xf16", "256x384xf16", "384xf16")
    opfuse.compile(text, target="sm_90a", constants=constants).save(path := Path(tmp_path / "layer.opfuse"))
    fake_nvrtc.side_effect = AssertionError("a kernel was built")
    program, pick = opfuse.load_program(path), Random(1)
    for _ in range(60):
        program(stand_in.place(np.empty((int(2 ** pick.uniform(0, 16)), 256), np.float16)), random("384xf16"))

    nvrtc._shipped.clear()
    launcher._functions.clear()
    monkeypatch.setattr(nvrtc, "driver_major_version", lambda: 12)
    with pytest.raises(AssertionError, match="a kernel was built"):  # since that driver cannot load them
        opfuse.load_program(path)(random("1x256xf16"), random("384xf16"))


def test_a_program_for_hopper_is_compiled_again_for_another_card(stand_in, tmp_path):
    data = pickle.dumps(scaled(target="sm_90a"))
    stand_in.card["COMPUTE_CAPABILITY_MAJOR"] = 8
    opfuse.backends.cuda.driver.discovery.gpu.cache_clear()
    assert pickle.loads(data).target == "sm_80"
