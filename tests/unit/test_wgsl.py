"""The WGSL of every sample program, and the linker that makes it. None of this needs a device."""

import pytest

import opfuse
from opfuse.backends.base.plan import Variant
from opfuse.backends.registry import backend_for
from opfuse.backends.webgpu.linker import link, wide_types
from tests import wgsl
from tests.programs import CASES, ROOT, trace
from tests.targets import skip_without_webgpu


@pytest.fixture
def validators():
    if not wgsl.has_validators():
        skip_without_webgpu("needs `make validators`")


def variants_of(module):
    opfuse.Pipeline("to-webgpu").run(module)
    return [each.variant for plan in backend_for("webgpu").main_plans(module, "webgpu") for each in plan.launches]


def linked(source, instance="THREADS=1"):
    return link(Variant("test", "", source, instance, 0, 1, 0, False))


def test_every_sample_passes_dawn_and_translates_to_metal(validators):
    paths = [*CASES, *sorted((ROOT / "examples").glob("*.mlir"))]
    wgsl.assert_valid(variant for path in paths for variant in variants_of(opfuse.load(path)))


def test_the_validators_find_faults(validators):
    main = "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) thread: u32) {{ {} }}"
    codes = [
        main.format("if thread == 0u { workgroupBarrier(); }"),
        "var<workgroup> big: array<u32, 5000>;" + main.format("big[thread] = 1u;"),
        "var<private> x: f64;" + main.format("x = 1.0;"),
    ]
    modules = [{"code": code, "dawn": "f64" not in code, "metal": True, "hasDefaultLimits": True} for code in codes]
    assert [len(faults) for faults in wgsl.faults_in(modules)] == [1, 1, 1]


def test_the_linker_unrolls_branches_and_instantiates():
    source = """
fn work(group: u32, thread: u32) {
  for (var i = 1u; i < TURNS; i++) {  // unrolled
    if !FLAG {
      let unused = min_T(1, 2);
    } else {
      let used = max_T(1, 2);
    }
  }
}
fn unreached() {}"""
    code = linked(source, "THREADS=1, TURNS=3, FLAG=true, T=i32")
    assert code.count("let used = max_i32(1, 2);") == 2 and "const i = 2u;" in code
    assert "fn max_i32(a: i32, b: i32)" in code and "min_i32" not in code and "unreached" not in code


@pytest.mark.parametrize(
    "body",
    [
        lambda ops, x, at: ops.rope(x, at, theta=1e4),
        lambda ops, x, at: ops.rms_norm(ops.take(x, at, axis=0), ops.constant(2, "8xf32"), eps=1e-6),
        lambda ops, x, at: ops.reduce(ops.concat(x, x, axis=0), kind="argmax", axes=[0], to="i32"),
    ],
    ids=["rope", "gather and norm", "search"],
)
def test_a_32_bit_program_needs_no_64_bit_type(body):
    for variant in variants_of(opfuse.parse(trace(body, "?x2x8xf32", "?xi32"))):
        assert not wide_types(variant.source) and "INDEX=i64" not in variant.instance


def test_a_file_name_stays_in_its_comment(tmp_path):
    (path := tmp_path / "a\nfn work() {}.mlir").write_text(trace(lambda ops, x: ops.neg(x), "4xf32"))
    (variant,) = variants_of(opfuse.load(path))
    assert "fn work() {}" not in link(variant)
