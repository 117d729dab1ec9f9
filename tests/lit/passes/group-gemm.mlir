// RUN: opfuse-opt %s -p fuse-gemm,group-gemm --check-each | filecheck %s

!x = tensor<?x8xf16>
!w = tensor<8x8xf16>

// The reader of the first product moves below the kernel.
// CHECK-LABEL: @one_input
// CHECK-NEXT: kernel.gemm %x, %wq, %wk {products = 2 : i64, separate}
// CHECK-NEXT: epilogue(
// CHECK-NEXT:   opf.relu
// CHECK-NEXT:   kernel.yield
// CHECK-NEXT: }
// CHECK-NEXT: opf.softmax
func.func @one_input(%x: !x, %wq: !w, %wk: tensor<8x2xf16>) -> (!x, tensor<?x2xf16>) {
  %q = opf.matmul %x, %wq : (!x, !w) -> !x
  %weights = opf.softmax %q {axis = 1} : (!x) -> !x
  %k = opf.matmul %x, %wk : (!x, tensor<8x2xf16>) -> tensor<?x2xf16>
  %kept = opf.relu %k : (tensor<?x2xf16>) -> tensor<?x2xf16>
  return %weights, %kept : !x, tensor<?x2xf16>
}

// CHECK-LABEL: @one_needs_the_other
// CHECK-NOT: separate
func.func @one_needs_the_other(%x: !w, %w: !w) -> !w {
  %0 = opf.matmul %x, %w : (!w, !w) -> !w
  %1 = opf.softmax %0 {axis = 1} : (!w) -> !w
  %2 = opf.matmul %x, %1 : (!w, !w) -> !w
  return %2 : !w
}

// CHECK-LABEL: @other_inputs_or_accumulators
// CHECK-NOT: separate
// CHECK: return
func.func @other_inputs_or_accumulators(%x: !w, %y: !w, %w: !w) -> (!w, !w, tensor<8x8xf32>) {
  %0 = opf.matmul %x, %w : (!w, !w) -> !w
  %1 = opf.matmul %y, %w : (!w, !w) -> !w
  %2 = opf.matmul %x, %y : (!w, !w) -> tensor<8x8xf32>
  return %0, %1, %2 : !w, !w, tensor<8x8xf32>
}
