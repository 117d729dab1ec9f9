// RUN: opfuse-opt %s -p route-attention,cse --check-each | filecheck %s
// RUN: opfuse-opt %s -p route-attention -o %t.once && opfuse-opt %t.once -p route-attention | diff - %t.once

!q = tensor<2x3x2x4xf32>
!k = tensor<2x5x2x4xf32>
!rows = tensor<3x1xi64>
!columns = tensor<5xi64>
!grid = tensor<3x5xi64>
!bits = tensor<3x5xi1>
!bias = tensor<3x5xf32>
!n = tensor<i64>
!x = tensor<f32>

// The last query stands at the last key.
// CHECK-LABEL: @window_from_iota
// CHECK-NEXT: kernel.attention %q, %k, %k {layout = "dense", causal = "bottom_right", window = 2 : i64}
// CHECK-NEXT: return
func.func @window_from_iota(%q: !q, %k: !k) -> !q {
  %two = arith.constant dense<2> : !n
  %rows = opf.iota {axis = 0} : () -> !rows
  %keys = opf.iota {axis = 0} : () -> !columns
  %positions = opf.add %rows, %two : (!rows, !n) -> !rows
  %distance = opf.sub %positions, %keys : (!rows, !columns) -> !grid
  %later = opf.compare %keys, %positions {predicate = "gt"} : (!columns, !rows) -> !bits
  %far = opf.compare %distance, %two {predicate = "ge"} : (!grid, !n) -> !bits
  %hidden = opf.or %later, %far : (!bits, !bits) -> !bits
  %mask = opf.not %hidden : (!bits) -> !bits
  %0 = opf.attention %q, %k, %k, %mask : (!q, !k, !k, !bits) -> !q
  return %0 : !q
}

// No attribute says a diagonal that is one off, or one that moves at run time, as a static cache's does.
// CHECK-LABEL: @other_diagonals
// CHECK: kernel.attention %q, %k, %k {layout = "dense"}
// CHECK-NEXT: mask() {
// CHECK: kernel.attention %q, %k, %k, %length {layout = "dense"}
// CHECK-NEXT: mask(%length_1: i64) {
func.func @other_diagonals(%q: !q, %k: !k, %length: !n) -> (!q, !q) {
  %rows = opf.iota {axis = 0} : () -> !rows
  %keys = opf.iota {axis = 0} : () -> !columns
  %earlier = opf.compare %keys, %rows {predicate = "lt"} : (!columns, !rows) -> !bits
  %0 = opf.attention %q, %k, %k, %earlier : (!q, !k, !k, !bits) -> !q
  %positions = opf.add %rows, %length : (!rows, !n) -> !rows
  %filled = opf.compare %keys, %positions {predicate = "le"} : (!columns, !rows) -> !bits
  %1 = opf.attention %q, %k, %k, %filled : (!q, !k, !k, !bits) -> !q
  return %0, %1 : !q, !q
}

// In i8 the products wrap, so the inequality is not the causal one.
// CHECK-LABEL: @indices_that_wrap
// CHECK: kernel.attention %q, %k, %k {layout = "dense"}
// CHECK-NEXT: mask() {
func.func @indices_that_wrap(%q: !q, %k: !k) -> !q {
  %large = arith.constant dense<126> : tensor<i8>
  %rows = opf.iota {axis = 0} : () -> tensor<3x1xi8>
  %keys = opf.iota {axis = 0} : () -> tensor<5xi8>
  %0 = opf.add %rows, %large : (tensor<3x1xi8>, tensor<i8>) -> tensor<3x1xi8>
  %1 = opf.add %keys, %large : (tensor<5xi8>, tensor<i8>) -> tensor<5xi8>
  %mask = opf.compare %1, %0 {predicate = "le"} : (tensor<5xi8>, tensor<3x1xi8>) -> !bits
  %2 = opf.attention %q, %k, %k, %mask : (!q, !k, !k, !bits) -> !q
  return %2 : !q
}

// As transformers has it: the padding is gathered by a flat index. A query may see no key, so the fill stays.
// CHECK-LABEL: @lowest_float_with_padding
// CHECK: %[[PADDING:.*]] = opf.reshape %is_token : (tensor<2x5xi1>) -> tensor<2x1x1x5xi1>
// CHECK: kernel.attention %q, %k, %k, %[[PADDING]] {layout = "dense", fill = -3.4{{.*}}, causal = "top_left"}
// CHECK-NEXT: mask(%[[BIT:.*]]: i1) {
// CHECK-NEXT: kernel.yield %[[BIT]]
func.func @lowest_float_with_padding(%q: !q, %k: !k, %is_token: tensor<2x5xi1>) -> !q {
  %zero = arith.constant dense<0.0> : !x
  %lowest = arith.constant dense<0xFF7FFFFF> : !x
  %five = arith.constant dense<5> : !n
  %batch = opf.iota {axis = 0} : () -> tensor<2x1x1x1xi64>
  %rows = opf.iota {axis = 0} : () -> !rows
  %keys = opf.iota {axis = 0} : () -> !columns
  %first = opf.mul %batch, %five : (tensor<2x1x1x1xi64>, !n) -> tensor<2x1x1x1xi64>
  %at = opf.add %first, %keys : (tensor<2x1x1x1xi64>, !columns) -> tensor<2x1x1x5xi64>
  %flat = opf.reshape %is_token : (tensor<2x5xi1>) -> tensor<10xi1>
  %padding = opf.take %flat, %at {axis = 0} : (tensor<10xi1>, tensor<2x1x1x5xi64>) -> tensor<2x1x1x5xi1>
  %causal = opf.compare %keys, %rows {predicate = "le"} : (!columns, !rows) -> !bits
  %seen = opf.and %causal, %padding : (!bits, tensor<2x1x1x5xi1>) -> tensor<2x1x3x5xi1>
  %mask = opf.select %seen, %zero, %lowest : (tensor<2x1x3x5xi1>, !x, !x) -> tensor<2x1x3x5xf32>
  %0 = opf.attention %q, %k, %k, %mask : (!q, !k, !k, tensor<2x1x3x5xf32>) -> !q
  return %0 : !q
}

// The argument may be a mask too, and a key that both hide scores lower than one that either does.
// CHECK-LABEL: @two_added_masks
// CHECK: kernel.attention %q, %k, %k, %seen, %other {layout = "dense"}
// CHECK-NEXT: score(
// CHECK-NOT: mask(
func.func @two_added_masks(%q: !q, %k: !k, %seen: !bits, %other: tensor<5xf32>) -> !q {
  %zero = arith.constant dense<0.0> : !x
  %lowest = arith.constant dense<0xFF7FFFFF> : !x
  %mask = opf.select %seen, %zero, %lowest : (!bits, !x, !x) -> !bias
  %both = opf.add %mask, %other : (!bias, tensor<5xf32>) -> !bias
  %0 = opf.attention %q, %k, %k, %both : (!q, !k, !k, !bias) -> !q
  return %0 : !q
}

// The distance is computed for each score. The power, which only the head decides, is not.
// CHECK-LABEL: @alibi
// CHECK: %slopes = opf.pow
// CHECK: kernel.attention %q, %k, %k, %slopes
// CHECK-NEXT: score(%score: f32, %slopes_1: f32) {
// CHECK: kernel.index {axis = 3
func.func @alibi(%q: !q, %k: !k) -> !q {
  %half = arith.constant dense<0.5> : !x
  %heads = opf.iota {axis = 0} : () -> tensor<2x1x1xf32>
  %slopes = opf.pow %half, %heads : (!x, tensor<2x1x1xf32>) -> tensor<2x1x1xf32>
  %rows = opf.iota {axis = 0} : () -> tensor<3x1xf32>
  %keys = opf.iota {axis = 0} : () -> tensor<5xf32>
  %distance = opf.sub %keys, %rows : (tensor<5xf32>, tensor<3x1xf32>) -> !bias
  %bias = opf.mul %slopes, %distance : (tensor<2x1x1xf32>, !bias) -> tensor<2x3x5xf32>
  %0 = opf.attention %q, %k, %k, %bias : (!q, !k, !k, tensor<2x3x5xf32>) -> !q
  return %0 : !q
}

// Two layers share one table, of the 7 distances. A function of the sum of the indices has none.
// CHECK-LABEL: @buckets_by_distance
// CHECK: %[[TABLE:.*]] = kernel.map {{.*}} -> tensor<1x2x1x7xf32>
// CHECK: opf.sqrt
// CHECK-COUNT-2: kernel.attention {{.*}}, %[[TABLE]] {
// CHECK-NOT: kernel.map
// CHECK: kernel.attention
// CHECK: opf.sqrt
func.func @buckets_by_distance(%q: !q, %k: !k, %table: tensor<2x3xf32>) -> !q {
  %rows = opf.iota {axis = 0} : () -> tensor<3x1xf32>
  %keys = opf.iota {axis = 0} : () -> tensor<5xf32>
  %signed = opf.sub %keys, %rows : (tensor<5xf32>, tensor<3x1xf32>) -> !bias
  %distance = opf.abs %signed : (!bias) -> !bias
  %root = opf.sqrt %distance : (!bias) -> !bias
  %bucket = opf.cast %root : (!bias) -> !grid
  %bias = opf.take %table, %bucket {axis = 1} : (tensor<2x3xf32>, !grid) -> tensor<2x3x5xf32>
  %0 = opf.attention %q, %k, %k, %bias : (!q, !k, !k, tensor<2x3x5xf32>) -> !q
  %1 = opf.attention %0, %k, %k, %bias : (!q, !k, !k, tensor<2x3x5xf32>) -> !q
  %sum = opf.add %keys, %rows : (tensor<5xf32>, tensor<3x1xf32>) -> !bias
  %other = opf.sqrt %sum : (!bias) -> !bias
  %2 = opf.attention %1, %k, %k, %other : (!q, !k, !k, !bias) -> !q
  return %2 : !q
}

// CHECK-LABEL: @gathered_by_a_stored_index
// CHECK: %[[BIAS:.*]] = kernel.map {{.*}} -> tensor<1x2x3x5xf32>
// CHECK: kernel.attention %q, %k, %k, %[[BIAS]] {
func.func @gathered_by_a_stored_index(%q: !q, %k: !k, %table: tensor<2x3xf32>, %index: !grid) -> !q {
  %bias = opf.take %table, %index {axis = 1} : (tensor<2x3xf32>, !grid) -> tensor<2x3x5xf32>
  %0 = opf.attention %q, %k, %k, %bias : (!q, !k, !k, tensor<2x3x5xf32>) -> !q
  return %0 : !q
}

// Rows of a packed batch are not positions in a sequence, so `causal` cannot say this.
// CHECK-LABEL: @packed
// CHECK: kernel.attention %q, %k, %k, %starts, %starts {layout = "packed"}
// CHECK-NEXT: mask() {
// input: starts=[0, 1, 3]
func.func @packed(%q: tensor<3x2x4xf32>, %k: tensor<5x2x4xf32>, %starts: tensor<3xi32>) -> tensor<3x2x4xf32> {
  %rows = opf.iota {axis = 0} : () -> !rows
  %keys = opf.iota {axis = 0} : () -> !columns
  %mask = opf.compare %keys, %rows {predicate = "le"} : (!columns, !rows) -> !bits
  %0 = opf.varlen_attention %q, %k, %k, %starts, %starts, %mask
    : (tensor<3x2x4xf32>, tensor<5x2x4xf32>, tensor<5x2x4xf32>, tensor<3xi32>, tensor<3xi32>, !bits) -> tensor<3x2x4xf32>
  return %0 : tensor<3x2x4xf32>
}
