// RUN: opfuse-opt %s -p canonicalize --check-each | filecheck %s

!t = tensor<2x3x4xf32>

// CHECK-LABEL: @transposes
// CHECK-NEXT: %[[T:.*]] = opf.transpose %x {perm = [2 : i64, 0 : i64, 1 : i64]}
// CHECK-NEXT: return %[[T]], %x
func.func @transposes(%x: !t) -> (tensor<4x2x3xf32>, !t) {
  %0 = opf.transpose %x {perm = [1, 2, 0]} : (!t) -> tensor<3x4x2xf32>
  %1 = opf.transpose %0 {perm = [1, 2, 0]} : (tensor<3x4x2xf32>) -> tensor<4x2x3xf32>
  %2 = opf.transpose %1 {perm = [1, 2, 0]} : (tensor<4x2x3xf32>) -> !t
  return %1, %2 : tensor<4x2x3xf32>, !t
}

// CHECK-LABEL: @reshapes
// CHECK-NEXT: return %x
func.func @reshapes(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %0 = opf.reshape %x : (tensor<?x8xf32>) -> tensor<?x2x4xf32>
  %1 = opf.reshape %0 : (tensor<?x2x4xf32>) -> tensor<?x8xf32>
  return %1 : tensor<?x8xf32>
}

// CHECK-LABEL: @spelled_out_bias
// CHECK-NEXT: opf.add %x, %bias
func.func @spelled_out_bias(%x: !t, %bias: tensor<4xf32>) -> !t {
  %0 = opf.reshape %bias : (tensor<4xf32>) -> tensor<1x1x4xf32>
  %1 = opf.broadcast %0 : (tensor<1x1x4xf32>) -> tensor<1x3x4xf32>
  %2 = opf.broadcast %1 : (tensor<1x3x4xf32>) -> !t
  %3 = opf.add %x, %2 : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @constants
// CHECK-NEXT: arith.constant dense<[3.000000e+00, 5.000000e+00]> : tensor<2xf32>
// CHECK-NEXT: return
func.func @constants() -> tensor<2xf32> {
  %0 = arith.constant dense<[1.0, 3.0]> : tensor<2xf32>
  %1 = arith.constant dense<4.0> : tensor<f32>
  %2 = opf.sqrt %1 : (tensor<f32>) -> tensor<f32>
  %3 = opf.add %0, %2 : (tensor<2xf32>, tensor<f32>) -> tensor<2xf32>
  return %3 : tensor<2xf32>
}

// CHECK-LABEL: @sizes_come_from_arguments
// CHECK-NOT: opf.exp
// CHECK: tensor.dim %x
func.func @sizes_come_from_arguments(%x: tensor<?xf32>) -> index {
  %zero = arith.constant 0 : index
  %0 = opf.exp %x : (tensor<?xf32>) -> tensor<?xf32>
  %1 = tensor.dim %0, %zero : tensor<?xf32>
  return %1 : index
}

// Kept: equal types, but the sizes may swap.
// CHECK-LABEL: @reshape_of_two_unknowns
// CHECK-NEXT: opf.reshape
func.func @reshape_of_two_unknowns(%x: tensor<?x?xf32>, %m: index, %n: index) -> tensor<?x?xf32> {
  %0 = opf.reshape %x, %m, %n : (tensor<?x?xf32>, index, index) -> tensor<?x?xf32>
  return %0 : tensor<?x?xf32>
}

// Kept: the broadcast is what gives the result its shape.
// CHECK-LABEL: @needed_broadcast
// CHECK-NEXT: opf.broadcast
func.func @needed_broadcast(%y: tensor<4xf32>) -> !t {
  %0 = opf.broadcast %y : (tensor<4xf32>) -> !t
  %1 = opf.add %0, %y : (!t, tensor<4xf32>) -> !t
  return %1 : !t
}

// Kept: a cast promises its rounding, and folding would add one.
// CHECK-LABEL: @roundings
// CHECK: opf.sqrt
// CHECK: opf.cast
func.func @roundings() -> tensor<f16> {
  %0 = arith.constant dense<2.0> : tensor<f16>
  %1 = opf.sqrt %0 : (tensor<f16>) -> tensor<f16>
  %2 = opf.cast %1 : (tensor<f16>) -> tensor<f16>
  return %2 : tensor<f16>
}

// CHECK-LABEL: @sort_then_slice
// CHECK-NEXT: %{{.*}}, %[[ORDER:.*]] = opf.topk %x {k = 3 : i64}
// CHECK-NEXT: opf.slice
// CHECK-NEXT: return %{{.*}}, %[[ORDER]]
func.func @sort_then_slice(%x: tensor<?x9xf32>) -> (tensor<?x2xf32>, tensor<?x3xi32>) {
  %0, %1 = opf.sort %x {axis = 1, descending} : (tensor<?x9xf32>) -> (tensor<?x9xf32>, tensor<?x9xi32>)
  %2 = opf.slice %0 {axis = 1, stop = 2} : (tensor<?x9xf32>) -> tensor<?x2xf32>
  %3 = opf.slice %1 {axis = -1, stop = 3} : (tensor<?x9xi32>) -> tensor<?x3xi32>
  return %2, %3 : tensor<?x2xf32>, tensor<?x3xi32>
}

// CHECK-LABEL: @only_the_first_indices
// CHECK-NEXT: opf.topk %x {k = 2 : i64}
func.func @only_the_first_indices(%x: tensor<9xf32>) -> tensor<2xi32> {
  %0, %1 = opf.sort %x {axis = 0, descending} : (tensor<9xf32>) -> (tensor<9xf32>, tensor<9xi32>)
  %2 = opf.slice %1 {axis = 0, stop = 2} : (tensor<9xi32>) -> tensor<2xi32>
  return %2 : tensor<2xi32>
}

// CHECK-LABEL: @sorts_that_are_no_topk
// CHECK-NOT: opf.topk
// CHECK: return
func.func @sorts_that_are_no_topk(%x: tensor<9xf32>, %y: tensor<9xf32>)
    -> (tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<9xi32>) {
  %ascending, %0 = opf.sort %x {axis = 0} : (tensor<9xf32>) -> (tensor<9xf32>, tensor<9xi32>)
  %least = opf.slice %ascending {axis = 0, stop = 2} : (tensor<9xf32>) -> tensor<2xf32>
  %descending, %1 = opf.sort %x {axis = 0, descending} : (tensor<9xf32>) -> (tensor<9xf32>, tensor<9xi32>)
  %middle = opf.slice %descending {axis = 0, start = 1, stop = 3} : (tensor<9xf32>) -> tensor<2xf32>
  %values, %order = opf.sort %y {axis = 0, descending} : (tensor<9xf32>) -> (tensor<9xf32>, tensor<9xi32>)
  %top = opf.slice %values {axis = 0, stop = 2} : (tensor<9xf32>) -> tensor<2xf32>
  return %least, %middle, %top, %order : tensor<2xf32>, tensor<2xf32>, tensor<2xf32>, tensor<9xi32>
}

// CHECK-LABEL: @offsets
// CHECK: opf.concat
// CHECK-NEXT: opf.cumsum {{.*}} : (tensor<5xi8>) -> tensor<5xi32>
// CHECK: opf.cumsum %x {axis = 0 : i64, reverse}
// CHECK-NEXT: opf.concat
func.func @offsets(%x: tensor<4xi8>) -> (tensor<5xi32>, tensor<5xi32>) {
  %zero = arith.constant dense<0> : tensor<1xi32>
  %0 = opf.cumsum %x {axis = 0} : (tensor<4xi8>) -> tensor<4xi32>
  %1 = opf.concat %zero, %0 {axis = 0} : (tensor<1xi32>, tensor<4xi32>) -> tensor<5xi32>
  %2 = opf.cumsum %x {axis = 0, reverse} : (tensor<4xi8>) -> tensor<4xi32>
  %3 = opf.concat %zero, %2 {axis = 0} : (tensor<1xi32>, tensor<4xi32>) -> tensor<5xi32>
  return %1, %3 : tensor<5xi32>, tensor<5xi32>
}

// CHECK-LABEL: @neutral_operands
// CHECK-NEXT: return %x, %n
func.func @neutral_operands(%x: !t, %n: tensor<4xi32>) -> (!t, tensor<4xi32>) {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %minus_zero = arith.constant dense<-0.0> : tensor<f32>
  %one = arith.constant dense<1.0> : tensor<f32>
  %none = arith.constant dense<0> : tensor<i32>
  %0 = opf.add %minus_zero, %x : (tensor<f32>, !t) -> !t
  %1 = opf.sub %0, %zero : (!t, tensor<f32>) -> !t
  %2 = opf.mul %1, %one : (!t, tensor<f32>) -> !t
  %3 = opf.add %n, %none : (tensor<4xi32>, tensor<i32>) -> tensor<4xi32>
  return %2, %3 : !t, tensor<4xi32>
}

// The exp gives 1 for either zero.
// CHECK-LABEL: @sign_of_zero_is_unobserved
// CHECK-NEXT: opf.neg %x
// CHECK-NEXT: opf.exp
func.func @sign_of_zero_is_unobserved(%x: !t) -> !t {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %0 = opf.add %x, %zero : (!t, tensor<f32>) -> !t
  %1 = opf.neg %0 : (!t) -> !t
  %2 = opf.exp %1 : (!t) -> !t
  return %2 : !t
}

// Kept: both turn -0 into 0, which the caller sees, and so does the division.
// CHECK-LABEL: @sign_of_zero_is_observed
// CHECK: opf.add %x
// CHECK: opf.sub %x
func.func @sign_of_zero_is_observed(%x: !t, %y: !t) -> (!t, !t) {
  %zero = arith.constant dense<0.0> : tensor<f32>
  %minus_zero = arith.constant dense<-0.0> : tensor<f32>
  %0 = opf.add %x, %zero : (!t, tensor<f32>) -> !t
  %1 = opf.sub %x, %minus_zero : (!t, tensor<f32>) -> !t
  %2 = opf.div %y, %1 : (!t, !t) -> !t
  %3 = opf.exp %2 : (!t) -> !t
  return %0, %3 : !t, !t
}

// Positions that are scaled and truncated become a table. Those that stay floats, or are too many, do not.
// CHECK-LABEL: @scaled_positions
// CHECK-DAG:   dense<[0, 0, 1, 1, 2]> : tensor<5xi64>
// CHECK-DAG:   opf.iota {{.*}} -> tensor<7xf32>
// CHECK-DAG:   opf.iota {{.*}} -> tensor<5000xf32>
func.func @scaled_positions() -> (tensor<5xi64>, tensor<7xf32>, tensor<5000xi64>) {
  %half = arith.constant dense<0.5> : tensor<f32>
  %0 = opf.iota {axis = 0} : () -> tensor<5xf32>
  %1 = opf.mul %0, %half : (tensor<5xf32>, tensor<f32>) -> tensor<5xf32>
  %2 = opf.cast %1 : (tensor<5xf32>) -> tensor<5xi64>
  %3 = opf.iota {axis = 0} : () -> tensor<7xf32>
  %4 = opf.mul %3, %half : (tensor<7xf32>, tensor<f32>) -> tensor<7xf32>
  %5 = opf.iota {axis = 0} : () -> tensor<5000xf32>
  %6 = opf.cast %5 : (tensor<5000xf32>) -> tensor<5000xi64>
  return %2, %4, %6 : tensor<5xi64>, tensor<7xf32>, tensor<5000xi64>
}
