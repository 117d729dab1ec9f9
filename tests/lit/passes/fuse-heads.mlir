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
// CHECK: kernel.partner %product {distance = 1 : i64}
// CHECK: kernel.rotate
// CHECK: opf.select
// CHECK-NOT: opf.rope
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

!turned = tensor<2x?x4xf16>
!cache = tensor<2x16x4xf16>

// Heads before tokens, as transformers has them.
// CHECK-LABEL: @norm_and_static_cache
// CHECK: kernel.gemm
// CHECK:   kernel.fold
// CHECK:   kernel.scatter {{.*}} {axes = [1 : i64, -1 : i64, 2 : i64]}
// CHECK-NOT: opf.put
func.func @norm_and_static_cache(%x: !x, %w: !w, %g: tensor<4xf16>, %slots: !ints, %cache: !cache) -> !cache {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.transpose %1 {perm = [1, 0, 2]} : (!heads) -> !turned
  %3 = opf.rms_norm %2, %g {eps = 1.0e-6} : (!turned, tensor<4xf16>) -> !turned
  %4 = opf.put %cache, %slots, %3 {axis = 1} : (!cache, !ints, !turned) -> !cache
  return %4 : !cache
}

// CHECK-LABEL: @norm_after_rope
// CHECK: kernel.rotate
// CHECK-NOT: kernel.fold
// CHECK: opf.rms_norm
func.func @norm_after_rope(%x: !x, %w: !w, %g: tensor<4xf16>, %positions: !ints) -> !heads {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %2 = opf.rope %1, %positions {theta = 100.0} : (!heads, !ints) -> !heads
  %3 = opf.rms_norm %2, %g {eps = 1.0e-6} : (!heads, tensor<4xf16>) -> !heads
  return %3 : !heads
}

// CHECK-LABEL: @norm_of_a_whole_row
// CHECK: opf.rms_norm
func.func @norm_of_a_whole_row(%x: !x, %w: !w, %g: tensor<8xf16>) -> tensor<?x1x8xf16> {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> tensor<?x1x8xf16>
  %2 = opf.rms_norm %1, %g {eps = 1.0e-6} : (tensor<?x1x8xf16>, tensor<8xf16>) -> tensor<?x1x8xf16>
  return %2 : tensor<?x1x8xf16>
}

// The features move by 1 and by 3, so they have no one partner.
// CHECK-LABEL: @roll
// CHECK-NOT: kernel.partner
// CHECK: opf.concat
func.func @roll(%x: !x, %w: !w) -> !heads {
  %0 = opf.matmul %x, %w : (!x, !w) -> !x
  %1 = opf.reshape %0 : (!x) -> !heads
  %low = opf.slice %1 {axis = -1, stop = 1} : (!heads) -> tensor<?x2x1xf16>
  %high = opf.slice %1 {axis = -1, start = 1} : (!heads) -> tensor<?x2x3xf16>
  %2 = opf.concat %high, %low {axis = -1} : (tensor<?x2x3xf16>, tensor<?x2x1xf16>) -> !heads
  return %2 : !heads
}

// CHECK-LABEL: @put_of_heads
// CHECK: opf.put
func.func @put_of_heads(%x: !w, %w: !w, %slots: tensor<2xi32>, %pool: tensor<8x5x4xf16>) -> tensor<8x5x4xf16> {
  %0 = opf.matmul %x, %w : (!w, !w) -> !w
  %1 = opf.reshape %0 : (!w) -> tensor<8x2x4xf16>
  %2 = opf.put %pool, %slots, %1 {axis = 1} : (tensor<8x5x4xf16>, tensor<2xi32>, tensor<8x2x4xf16>) -> tensor<8x5x4xf16>
  return %2 : tensor<8x5x4xf16>
}
