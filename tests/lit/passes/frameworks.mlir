// The spellings of torch and JAX, through the whole pipeline.
// RUN: opfuse-opt %s -p to-kernels --check-each | filecheck %s

!x = tensor<2x3x16xf16>
!rows = tensor<6x16xf16>
!w = tensor<16x16xf16>
!heads = tensor<2x2x3x8xf16>
!half = tensor<2x2x3x4xf16>
!table = tensor<3x8xf16>

// Rope moves before the transpose and into the epilogue, and the other product still shares the launch.
// CHECK-LABEL: @rope_on_heads_before_tokens
// CHECK: kernel.gemm %x, {{.*}} separate
// CHECK: kernel.partner
// CHECK-NOT: kernel.{{gemm|map}}
func.func @rope_on_heads_before_tokens(%x: !x, %wq: !w, %wv: !w, %cos: !table, %sin: !table) -> (!heads, !rows) {
  %flat = opf.reshape %x : (!x) -> !rows
  %q = opf.matmul %flat, %wq : (!rows, !w) -> !rows
  %v = opf.matmul %flat, %wv : (!rows, !w) -> !rows
  %0 = opf.reshape %q : (!rows) -> tensor<2x3x2x8xf16>
  %1 = opf.transpose %0 {perm = [0, 2, 1, 3]} : (tensor<2x3x2x8xf16>) -> !heads
  %2 = opf.mul %1, %cos : (!heads, !table) -> !heads
  %low = opf.slice %1 {axis = 3, stop = 4} : (!heads) -> !half
  %high = opf.slice %1 {axis = 3, start = 4} : (!heads) -> !half
  %3 = opf.neg %high : (!half) -> !half
  %4 = opf.concat %3, %low {axis = -1} : (!half, !half) -> !heads
  %5 = opf.mul %4, %sin : (!heads, !table) -> !heads
  %6 = opf.add %2, %5 : (!heads, !heads) -> !heads
  return %6, %v : !heads, !rows
}

// CHECK-LABEL: @a_batch_of_one
// CHECK: kernel.gemm
// CHECK-NOT: kernel.map
func.func @a_batch_of_one(%x: tensor<1x6x16xf16>, %w: !w) -> tensor<1x6x16xf16> {
  %flat = opf.reshape %x : (tensor<1x6x16xf16>) -> !rows
  %0 = opf.matmul %flat, %w : (!rows, !w) -> !rows
  %1 = opf.reshape %0 : (!rows) -> tensor<1x6x16xf16>
  %2 = opf.add %x, %1 : (tensor<1x6x16xf16>, tensor<1x6x16xf16>) -> tensor<1x6x16xf16>
  return %2 : tensor<1x6x16xf16>
}

// Gathered rows load in wide accesses, so the norm reads them where they are.
// CHECK-LABEL: @embedding_and_layer_norm
// CHECK-NOT: kernel.map
// CHECK: kernel.reduce
// CHECK: kernel.load
func.func @embedding_and_layer_norm(%table: !w, %at: tensor<6xi32>, %scale: tensor<16xf16>) -> !rows {
  %0 = opf.take %table, %at {axis = 0} : (!w, tensor<6xi32>) -> !rows
  %1 = opf.layer_norm %0, %scale, %scale {eps = 1e-5} : (!rows, tensor<16xf16>, tensor<16xf16>) -> !rows
  return %1 : !rows
}
