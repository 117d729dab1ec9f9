// RUN: opfuse-opt %s -p to-cuda -split-input-file -verify-diagnostics | filecheck %s

!t = tensor<?x8xf16>

// Equal kernels share one source, which names the lines that it came from.
// CHECK: launch.target = "sm_90a"
// CHECK-NEXT: launch.source @gemm_add {
// CHECK: op::add(v0, v1);  // at {{.*}}lower-to-cuda.mlir:[[# @LINE + 8]]:3"
// CHECK-NOT: launch.source
// CHECK: launch.require
// CHECK: %[[A:.*]] = launch.alloc
// CHECK-NEXT: launch.run %x, %w, %y, %[[A]] {kernel = @gemm_add, spec = #launch.spec<gemm {accumulator = "f16", parts = 
// CHECK: launch.run %[[A]], %w, %y, %{{.*}} {kernel = @gemm_add,
func.func @main(%x: !t, %w: tensor<8x8xf16>, %y: !t) -> !t {
  %0 = opf.matmul %x, %w : (!t, tensor<8x8xf16>) -> !t
  %1 = opf.add %0, %y : (!t, !t) -> !t
  %2 = opf.matmul %1, %w : (!t, tensor<8x8xf16>) -> !t
  %3 = opf.add %2, %y : (!t, !t) -> !t
  return %3 : !t
}

// -----

!t = tensor<4xf32>

// CHECK-LABEL: @donated
// CHECK-NOT: launch.copy
// CHECK: return %cache
func.func @donated(%cache: !t {opf.donate}, %at: tensor<4xi32>, %new: !t) -> !t {
  %0 = opf.put %cache, %at, %new {axis = 0} : (!t, tensor<4xi32>, !t) -> !t
  return %0 : !t
}

// Not in place: the old contents are read as well.
// CHECK-LABEL: @donated_and_read
// CHECK: launch.copy %cache
func.func @donated_and_read(%cache: !t {opf.donate}, %at: tensor<4xi32>) -> !t {
  %0 = opf.put %cache, %at, %cache {axis = 0} : (!t, tensor<4xi32>, !t) -> !t
  return %0 : !t
}
