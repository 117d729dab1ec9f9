// RUN: opfuse-opt %s -p to-kernels --check-each | filecheck %s

!x = tensor<3x8xf16>
!w = tensor<8x8xf16>
!heads = tensor<3x2x4xf16>
!sums = tensor<3x2x1xf16>
!turned = tensor<2x3x4xf16>
!gain = tensor<4xf32>

// CHECK-LABEL: @run_time_epsilon
// CHECK: kernel.gemm
// CHECK:   kernel.fold
// CHECK-NOT: kernel.{{reduce|map}}
func.func @run_time_epsilon(%x: !x, %w: !w, %epsilon: tensor<f16>) -> !heads {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.mul %1, %1 : (!heads, !heads) -> !heads
  %3 = opf.reduce %2 {kind = "sum", axes = [2], keepdims} : (!heads) -> !sums
  %4 = opf.abs %epsilon : (tensor<f16>) -> tensor<f16>
  %5 = opf.add %3, %4 : (!sums, tensor<f16>) -> !sums
  %6 = opf.div %1, %5 : (!heads, !sums) -> !heads
  return %6 : !heads
}

// CHECK-LABEL: @extreme_of_a_head
// CHECK: kernel.reduce
func.func @extreme_of_a_head(%x: !x, %w: !w) -> !heads {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.reduce %1 {kind = "max", axes = [2], keepdims} : (!heads) -> !sums
  %3 = opf.sub %1, %2 : (!heads, !sums) -> !heads
  return %3 : !heads
}

// The weight's arithmetic, the product with a table after the transpose, and an empty remainder take no kernel.
// CHECK-LABEL: @one_plus_weight
// CHECK-NOT: kernel.map
// CHECK: kernel.gemm
// CHECK-NOT: kernel.{{reduce|map}}
func.func @one_plus_weight(%x: !x, %w: !w, %gain: !gain, %table: tensor<3x4xf16>) -> !turned {
  %one = arith.constant dense<1.0> : tensor<f32>
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.transpose %1 {perm = [1, 0, 2]} : (!heads) -> !turned
  %3 = opf.add %gain, %one : (!gain, tensor<f32>) -> !gain
  %4 = opf.rms_norm %2, %3 {eps = 1.0e-6} : (!turned, !gain) -> !turned
  %5 = opf.mul %4, %table : (!turned, tensor<3x4xf16>) -> !turned
  %6 = opf.slice %4 {axis = 2, start = 4} : (!turned) -> tensor<2x3x0xf16>
  %7 = opf.concat %5, %6 {axis = 2} : (!turned, tensor<2x3x0xf16>) -> !turned
  return %7 : !turned
}

// A norm of whole rows stays together, and the product stores one result.
// CHECK-LABEL: @spelled_norm_of_rows
// CHECK: = kernel.gemm {{.*}} -> tensor<3x8xf16>
// CHECK: kernel.reduce
// CHECK:   opf.mul
// CHECK:   kernel.fold
// CHECK-NOT: kernel.map
func.func @spelled_norm_of_rows(%x: !x, %w: !w) -> !x {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.mul %0, %0 : (!x, !x) -> !x
  %2 = opf.reduce %1 {kind = "sum", axes = [1], keepdims} : (!x) -> tensor<3x1xf16>
  %3 = opf.div %0, %2 : (!x, tensor<3x1xf16>) -> !x
  return %3 : !x
}
