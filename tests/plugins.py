"""Plug-in ops for the tests, and a fixture that forgets whatever a test adds through opfuse.extend."""

import runpy

import numpy as np
import pytest

from opfuse import extend
from opfuse.dialects.opf import TABLE_OPS
from opfuse.dialects.plugin import PLUGIN_OPS
from opfuse.passes.general.apply_rules import PLUGIN_RULES
from opfuse.support.plugins import EXTENSIONS, TORCH_OPS
from tests.programs import ROOT

RECURRENCE = ROOT / "examples" / "recurrence"

# Two results of different shapes, an operand without `...`, and attributes. A block takes a row.
CENTER_CUDA = """
__device__ void kernel(const Args& args) {
  float sum = 0;
  for (i64 i = 0; i < args.n; ++i) sum += args.x(blockIdx.x, i);
  const float mean = sum / args.n;
  const float scale = args.negate ? -args.scale : args.scale;
  for (i64 i = threadIdx.x; i < args.n; i += blockDim.x)
    args.out0.store((args.x(blockIdx.x, i) - mean) * args.w(i) * scale, blockIdx.x, i);
  if (threadIdx.x == 0) args.out1.store(mean, blockIdx.x);
}"""
CENTER_WGSL = """
    fn kernel(args: Args, row: u32, thread: u32) {
        var sum = 0.0;
        for (var i = 0u; i < args.n; i++) { sum += load_x(row, i); }
        let mean = sum / f32(args.n);
        let scale = select(attribute_scale, -attribute_scale, attribute_negate);
        for (var i = thread; i < args.n; i += 64) { store_out0((load_x(row, i) - mean) * load_w(i) * scale, row, i); }
        if thread == 0 { store_out1(mean, row); }
    }"""

# No epilogue, so it may read its first result back. A thread takes a row.
WINDOWS_CUDA = """
__device__ void kernel(const Args& args) {
  const i64 row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= args.rows) return;
  int positive = 0;
  for (i64 i = 0; i < args.n - args.k + 1; ++i) {
    args.out0.store(0, row, i);
    for (int j = 0; j < args.k; ++j) *args.out0.address(row, i) += args.x(row, i + j);
    positive += args.out0(row, i) > 0;
  }
  args.out1.store(positive, row);
}"""
WINDOWS_WGSL = """
fn kernel(args: Args, group: u32, thread: u32) {
  let row = group * 32 + thread;
  if row >= args.rows { return; }
  var positive = 0;
  for (var i = 0u; i < args.n - attribute_k + 1; i++) {
    store_out0(0, row, i);
    for (var j = 0u; j < attribute_k; j++) { store_out0(load_out0(row, i) + load_x(row, i + j), row, i); }
    positive += i32(load_out0(row, i) > 0);
  }
  store_out1(positive, row);
}"""


def center(x, w, scale, negate):
    mean = x.sum(-1) / x.shape[-1]
    return (x - mean[..., None]) * w * (-scale if negate else scale), mean


def windows(x, k):
    sums = np.lib.stride_tricks.sliding_window_view(x, k, -1).sum(-1)
    return sums, (sums > 0).sum(-1)


def add_test_ops():
    extend.add_op(
        "test.center(x: float[..., n], w: float2[n], scale: float = 1, negate: bool = False)"
        " -> (float[..., n], f32[...])",
        numpy=center,
        cuda=extend.Kernel(CENTER_CUDA, lambda sizes: (sizes.batch, 64)),
        wgsl=extend.Kernel(CENTER_WGSL, lambda sizes: (sizes.batch, 64)),
        epilogue=True,
    )
    extend.add_op(
        "test.windows(x: i32[rows, n], *, k: int) -> (i32[rows, n - k + 1], i32[rows])",
        numpy=windows,
        cuda=extend.Kernel(WINDOWS_CUDA, lambda sizes: (-(-sizes.rows // 32), 32)),
        wgsl=extend.Kernel(WINDOWS_WGSL, lambda sizes: (-(-sizes.rows // 32), 32)),
    )


@pytest.fixture
def no_plugins_left():
    tables = [PLUGIN_OPS, TABLE_OPS, TORCH_OPS]
    saved, rules = [dict(table) for table in tables], list(PLUGIN_RULES)
    extensions = list(EXTENSIONS)
    yield
    PLUGIN_RULES[:], EXTENSIONS[:] = rules, extensions
    for table, contents in zip(tables, saved, strict=True):
        table.clear()
        table.update(contents)


@pytest.fixture
def plugins(no_plugins_left):
    """The example's recurrence, test.center and test.windows."""
    runpy.run_path(str(RECURRENCE / "opfuse_recurrence" / "__init__.py"))
    add_test_ops()
