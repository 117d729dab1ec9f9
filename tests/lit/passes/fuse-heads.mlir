// RUN: opfuse-opt %s -p fuse-gemm,dce --check-each | filecheck %s

!x = tensor<?x8xf16>
!w = tensor<8x8xf16>
!heads = tensor<?x2x4xf16>
!half = tensor<?x2x2xf16>
!ints = tensor<?xi32>
!pool = tensor<16x2x4xf16>

// The pool is donated, so the append stays although nothing reads its result.
// CHECK-LABEL: @rope_and_append
// CHECK: kernel.gemm {{.*}} {heads = [4 : i64]}
// CHECK:   kernel.partner %product
// CHECK:   kernel.rotate
// CHECK:   kernel.scatter
// CHECK-NEXT: kernel.yield
// CHECK-NEXT: }
// CHECK-NEXT: return
func.func @rope_and_append(%x: !x, %w: !w, %positions: !ints, %slots: !ints, %pool: !pool {opf.donate}) -> !heads {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.rope %1, %positions {theta = 100.0} : (!heads, !ints) -> !heads
  %3 = opf.put %pool, %slots, %2 {axis = 0} : (!pool, !ints, !heads) -> !pool
  return %2 : !heads
}

// CHECK-LABEL: @rotate_half
// CHECK: kernel.gemm
// CHECK:   kernel.partner
// CHECK-NOT: opf.concat
// CHECK:   opf.add
// CHECK-NEXT: kernel.yield
func.func @rotate_half(%x: !x, %w: !w, %cos: tensor<?x1x4xf16>, %sin: tensor<?x1x4xf16>) -> !heads {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.mul %1, %cos : (!heads, tensor<?x1x4xf16>) -> !heads
  %low = opf.slice %1 {axis = -1, stop = 2} : (!heads) -> !half
  %high = opf.slice %1 {axis = -1, start = 2} : (!heads) -> !half
  %3 = opf.neg %high : (!half) -> !half
  %4 = opf.concat %3, %low {axis = -1} : (!half, !half) -> !heads
  %5 = opf.mul %4, %sin : (!heads, tensor<?x1x4xf16>) -> !heads
  %6 = opf.add %2, %5 : (!heads, !heads) -> !heads
  return %6 : !heads
}

// CHECK-LABEL: @only_some_features_turn
// CHECK: opf.rope
func.func @only_some_features_turn(%x: !x, %w: !w, %positions: !ints, %frequencies: tensor<1xf32>) -> !heads {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.rope %1, %positions, %frequencies : (!heads, !ints, tensor<1xf32>) -> !heads
  return %2 : !heads
}

// CHECK-LABEL: @heads_across_rows
// CHECK: opf.rope
func.func @heads_across_rows(%x: tensor<4x8xf16>, %w: !w, %positions: tensor<2xi32>) -> tensor<2x4x4xf16> {
  %0 = opf.matmul %x, %w : (tensor<4x8xf16>, !w) -> tensor<4x8xf16>
  %1 = opf.reshape %0 : (tensor<4x8xf16>) -> tensor<2x4x4xf16>
  %2 = opf.rope %1, %positions {theta = 100.0} : (tensor<2x4x4xf16>, tensor<2xi32>) -> tensor<2x4x4xf16>
  return %2 : tensor<2x4x4xf16>
}

// CHECK-LABEL: @put_of_columns
// CHECK: opf.put
func.func @put_of_columns(%x: !w, %w: !w, %slots: tensor<8xi32>) -> !w {
  %0 = opf.matmul %x, %w : (!w, !w) -> !w
  %1 = opf.put %w, %slots, %0 {axis = 1} : (!w, tensor<8xi32>, !w) -> !w
  return %1 : !w
}
