// RUN: opfuse-opt %s -p fuse-gemm,dce --check-each | filecheck %s

!x = tensor<?x8xf16>
!w = tensor<8x16xf16>
!y = tensor<?x16xf16>

// CHECK-LABEL: @gate_and_up
// CHECK-DAG: opf.slice %w {{.*}}start = 8
// CHECK-DAG: opf.slice %bias {{.*}}start = 8
// CHECK: kernel.gemm {{.*}} {products = 2 : i64}
// CHECK-NOT: kernel.gemm
func.func @gate_and_up(%x: !x, %w: !w, %bias: tensor<16xf16>) -> !x {
  %0 = opf.matmul %x, %w : (!x, !w) -> !y
  %1 = opf.add %0, %bias : (!y, tensor<16xf16>) -> !y
  %gate = opf.slice %1 {axis = 1, stop = 8} : (!y) -> !x
  %up = opf.slice %1 {axis = 1, start = 8} : (!y) -> !x
  %2 = opf.silu %gate : (!x) -> !x
  %3 = opf.mul %2, %up : (!x, !x) -> !x
  return %3 : !x
}

// CHECK-LABEL: @slices_of_heads
// CHECK-COUNT-2: opf.slice %w
// CHECK-NOT: opf.rope
func.func @slices_of_heads(%x: !x, %w: !w, %at: tensor<?xi32>) -> (tensor<?x3x4xf16>, tensor<?x1x4xf16>) {
  %0 = opf.matmul %x, %w : (!x, !w) -> !y
  %1 = opf.reshape %0 : (!y) -> tensor<?x4x4xf16>
  %q = opf.slice %1 {axis = 1, stop = 3} : (tensor<?x4x4xf16>) -> tensor<?x3x4xf16>
  %v = opf.slice %1 {axis = 1, start = 3} : (tensor<?x4x4xf16>) -> tensor<?x1x4xf16>
  %2 = opf.rope %q, %at {theta = 100.0} : (tensor<?x3x4xf16>, tensor<?xi32>) -> tensor<?x3x4xf16>
  return %2, %v : tensor<?x3x4xf16>, tensor<?x1x4xf16>
}

// CHECK-LABEL: @nothing_would_fuse
// CHECK: kernel.gemm %x, %w :
func.func @nothing_would_fuse(%x: !x, %w: !w) -> (!x, !x) {
  %0 = opf.matmul %x, %w : (!x, !w) -> !y
  %1 = opf.slice %0 {axis = 1, stop = 8} : (!y) -> !x
  %2 = opf.slice %0 {axis = 1, start = 8} : (!y) -> !x
  return %1, %2 : !x, !x
}

// CHECK-LABEL: @the_whole_is_needed
// CHECK: kernel.gemm %x, %w :
// CHECK-NOT: kernel.gemm
func.func @the_whole_is_needed(%x: !x, %w: !w) -> (!x, !y) {
  %0 = opf.matmul %x, %w : (!x, !w) -> !y
  %1 = opf.slice %0 {axis = 1, stop = 8} : (!y) -> !x
  %2 = opf.silu %1 : (!x) -> !x
  return %2, %0 : !x, !y
}

// CHECK-LABEL: @slices_overlap
// CHECK: kernel.gemm %x, %w :
func.func @slices_overlap(%x: !x, %w: !w) -> !x {
  %0 = opf.matmul %x, %w : (!x, !w) -> !y
  %1 = opf.slice %0 {axis = 1, stop = 8} : (!y) -> !x
  %2 = opf.slice %0 {axis = 1, start = 4, stop = 12} : (!y) -> !x
  %3 = opf.mul %1, %2 : (!x, !x) -> !x
  return %3 : !x
}

// Every other column of a large row-major weight is no matrix that a main loop can load.
// CHECK-LABEL: @the_weight_would_be_copied
// CHECK: kernel.gemm %x, %w :
func.func @the_weight_would_be_copied(%x: tensor<2x8192xf16>, %w: tensor<8192x16xf16>) -> tensor<2x8xf16> {
  %0 = opf.matmul %x, %w : (tensor<2x8192xf16>, tensor<8192x16xf16>) -> tensor<2x16xf16>
  %1 = opf.slice %0 {axis = 1, step = 2} : (tensor<2x16xf16>) -> tensor<2x8xf16>
  %2 = opf.slice %0 {axis = 1, start = 1, step = 2} : (tensor<2x16xf16>) -> tensor<2x8xf16>
  %3 = opf.mul %1, %2 : (tensor<2x8xf16>, tensor<2x8xf16>) -> tensor<2x8xf16>
  return %3 : tensor<2x8xf16>
}
