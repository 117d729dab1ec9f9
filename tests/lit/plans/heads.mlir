// RUN: opfuse-opt %s --emit plan | filecheck %s
// RUN: opfuse-opt %s --emit plan --target sm_80 | filecheck %s --check-prefix=AMPERE

// The values are stored with their heads first, as a growing cache wants them, so nothing is copied.
// CHECK: launch gemm_
// CHECK-NOT: launch
// CHECK: return result0: 256x4x64xbf16, result1: 4x256x64xbf16

// AMPERE: launch gemm_{{.*}}mma
// AMPERE: launch gemm_{{.*}}_sum
// AMPERE-NOT: launch
!x = tensor<256x256xbf16>
!heads = tensor<256x4x64xbf16>
func.func @main(%x: !x, %wq: !x, %wv: !x, %at: tensor<256xi32>) -> (!heads, tensor<4x256x64xbf16>) {
  %0 = opf.matmul %x, %wq : (!x, !x) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %q = opf.rope %1, %at {theta = 100.0} : (!heads, tensor<256xi32>) -> !heads
  %2 = opf.matmul %x, %wv : (!x, !x) -> !x
  %3 = opf.reshape %2 : (!x) -> !heads
  %v = opf.transpose %3 {perm = [1, 0, 2]} : (!heads) -> tensor<4x256x64xbf16>
  return %q, %v : !heads, tensor<4x256x64xbf16>
}
