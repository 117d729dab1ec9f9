// RUN: opfuse-opt %s --split-input-file -p derive-block-masks,derive-block-masks | filecheck %s

// Arithmetic gets bounds. A length that depends only on the batch is loaded, and needs no table.
// CHECK-LABEL: func.func @static_cache
// CHECK-NOT:   kernel.block_mask
// CHECK:       bounds(%batch: i64, {{.*}}, %first_key: i64, %last_key: i64, %[[LENGTHS:.*]]: tensor<2x1x1x1xi64>) {
// CHECK:         %[[LENGTH:.*]] = kernel.load %[[LENGTHS]], %batch,
// CHECK-NEXT:    %[[ALL:.*]] = opf.compare %last_key, %[[LENGTH]] {predicate = "lt"}
// CHECK-NEXT:    %[[ANY:.*]] = opf.compare %first_key, %[[LENGTH]] {predicate = "lt"}
// CHECK-NEXT:    %[[NOT_ALL:.*]] = opf.not %[[ALL]]
// CHECK-NEXT:    kernel.yield %[[ANY]], %[[NOT_ALL]] : i1, i1
!t = tensor<2x?x4x64xf16>
func.func @static_cache(%x: !t, %lengths: tensor<2x1x1x1xi64>) -> !t {
  %0 = kernel.attention %x, %x, %x, %lengths {layout = "dense"} : (!t, !t, !t, tensor<2x1x1x1xi64>) -> !t
    mask(%length: i64) {
      %key = kernel.index {axis = 3} : () -> i64
      %seen = opf.compare %key, %length {predicate = "lt"} : (i64, i64) -> i1
      kernel.yield %seen : i1
    }
  return %0 : !t
}

// -----

// Two layers share the table of their padding, which has no axis of heads or of queries.
// CHECK-LABEL: func.func @two_layers
// CHECK:       %[[TABLE:.*]] = kernel.block_mask {{.*}} -> tensor<2x1x1x2xi32>
// CHECK-NOT:   kernel.block_mask
// CHECK:       kernel.attention %x, %x, %x, %[[TABLE]], %is_token {{.*}}block_mask
// CHECK-NOT:   kernel.block_mask
// CHECK:       kernel.attention {{.*}}, %[[TABLE]], %is_token {{.*}}block_mask
!t = tensor<2x1000x4x64xf16>
!m = tensor<2x1x1x1000xi1>
func.func @two_layers(%x: !t, %is_token: !m) -> !t {
  %0 = kernel.attention %x, %x, %x, %is_token {layout = "dense", causal = "top_left"} : (!t, !t, !t, !m) -> !t
    mask(%seen: i1) {
      kernel.yield %seen : i1
    }
  %1 = kernel.attention %0, %0, %0, %is_token {layout = "dense"} : (!t, !t, !t, !m) -> !t
    mask(%seen: i1) {
      kernel.yield %seen : i1
    }
  return %1 : !t
}

// -----

// A few keys are not worth a table, and nothing bounds a tensor. An attention with no mask stays as it is.
// CHECK-LABEL: func.func @few_keys
// CHECK-NOT:   block_mask
// CHECK-NOT:   bounds
!t = tensor<2x197x4x64xf16>
!m = tensor<2x1x1x197xi1>
func.func @few_keys(%x: !t, %is_token: !m) -> !t {
  %0 = kernel.attention %x, %x, %x, %is_token {layout = "dense"} : (!t, !t, !t, !m) -> !t
    mask(%seen: i1) {
      kernel.yield %seen : i1
    }
  %1 = kernel.attention %0, %0, %0 {layout = "dense"} : (!t, !t, !t) -> !t
  return %1 : !t
}

// -----

// A bias that all heads share may be an additive mask. One for each head would cost too much to classify.
// CHECK-LABEL: func.func @biases
// CHECK:       kernel.block_mask {{.*}}, %shared {empty_only}
// CHECK:       kernel.attention {{.*}}block_mask
// CHECK-NOT:   block_mask
!t = tensor<1x2048x4x64xf32>
func.func @biases(%x: !t, %shared: tensor<2048x2048xf32>, %own: tensor<4x2048x2048xf32>) -> !t {
  %0 = kernel.attention %x, %x, %x, %shared {layout = "dense"} : (!t, !t, !t, tensor<2048x2048xf32>) -> !t
    score(%score: f32, %bias: f32) {
      %sum = opf.add %score, %bias : (f32, f32) -> f32
      kernel.yield %sum : f32
    }
  %1 = kernel.attention %0, %0, %0, %own {layout = "dense"} : (!t, !t, !t, tensor<4x2048x2048xf32>) -> !t
    score(%score: f32, %bias: f32) {
      %sum = opf.add %score, %bias : (f32, f32) -> f32
      kernel.yield %sum : f32
    }
  return %1 : !t
}
