// RUN: opfuse-opt %s -p import-stablehlo,import-stablehlo --split-input-file --verify-diagnostics | filecheck %s

// CHECK-LABEL: @main(%arg0: tensor<2x3xf32>, %arg1: tensor<4x3xf32>, %arg2: tensor<4xf32>)
// CHECK-NEXT: %[[W:.*]] = opf.transpose %arg1
// CHECK-NEXT: %[[Y:.*]] = opf.matmul %arg0, %[[W]]
// CHECK-NEXT: %[[B:.*]] = opf.broadcast %arg2
// CHECK-NEXT: %[[S:.*]] = opf.add %[[Y]], %[[B]]
// CHECK-NEXT: opf.reduce %[[S]] {kind = "max", axes = [1 : i64]}
// CHECK-NEXT: return
func.func @main(%arg7: tensor<2x3xf32>, %arg8: tensor<4x3xf32>, %arg9: tensor<4xf32>) -> tensor<2xf32> {
  %0 = "stablehlo.dot_general"(%arg7, %arg8) <{dot_dimension_numbers = #stablehlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1]>}> : (tensor<2x3xf32>, tensor<4x3xf32>) -> tensor<2x4xf32>
  %1 = "stablehlo.broadcast_in_dim"(%arg9) <{broadcast_dimensions = array<i64: 1>}> : (tensor<4xf32>) -> tensor<2x4xf32>
  %2 = "stablehlo.add"(%0, %1) : (tensor<2x4xf32>, tensor<2x4xf32>) -> tensor<2x4xf32>
  %3 = "stablehlo.constant"() <{value = dense<0xFF800000> : tensor<f32>}> : () -> tensor<f32>
  %4 = "stablehlo.reduce"(%2, %3) <{dimensions = array<i64: 1>}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %5 = "stablehlo.maximum"(%a, %b) : (tensor<f32>, tensor<f32>) -> tensor<f32>
    "stablehlo.return"(%5) : (tensor<f32>) -> ()
  }) : (tensor<2x4xf32>, tensor<f32>) -> tensor<2xf32>
  return %4 : tensor<2xf32>
}

// -----

// The second window is as long as the axis, but reaches both ways.
// CHECK-LABEL: @main
// CHECK-NOT: func.call
// CHECK: opf.cumsum %arg0 {axis = 0 : i64, reverse}
// CHECK-NOT: opf.cumsum
// CHECK: opf.reduce_window
// CHECK-NOT: func.func private
func.func @main(%x: tensor<3xi32>) -> tensor<3xi32> {
  %zero = "stablehlo.constant"() <{value = dense<0> : tensor<i32>}> : () -> tensor<i32>
  %0 = func.call @cumsum(%x, %zero) : (tensor<3xi32>, tensor<i32>) -> tensor<3xi32>
  %1 = "stablehlo.reduce_window"(%0, %zero) <{padding = dense<[[1, 1]]> : tensor<1x2xi64>, window_dimensions = array<i64: 3>}> ({
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %2 = "stablehlo.add"(%a, %b) : (tensor<i32>, tensor<i32>) -> tensor<i32>
    "stablehlo.return"(%2) : (tensor<i32>) -> ()
  }) : (tensor<3xi32>, tensor<i32>) -> tensor<3xi32>
  return %1 : tensor<3xi32>
}
func.func private @cumsum(%x: tensor<3xi32>, %zero: tensor<i32>) -> tensor<3xi32> {
  %0 = "stablehlo.reduce_window"(%x, %zero) <{padding = dense<[[0, 2]]> : tensor<1x2xi64>, window_dimensions = array<i64: 3>}> ({
  ^bb0(%a: tensor<i32>, %b: tensor<i32>):
    %1 = "stablehlo.add"(%a, %b) : (tensor<i32>, tensor<i32>) -> tensor<i32>
    "stablehlo.return"(%1) : (tensor<i32>) -> ()
  }) : (tensor<3xi32>, tensor<i32>) -> tensor<3xi32>
  return %0 : tensor<3xi32>
}

// -----

// CHECK-LABEL: @main
// CHECK: opf.sort %arg0 {axis = 0 : i64, descending}
// CHECK: opf.take %{{.*}} {axis = 0 : i64}
func.func @main(%x: tensor<5x2xf32>, %at: tensor<3x1xi32>) -> tensor<3x2xf32> {
  %0 = "stablehlo.sort"(%x) <{dimension = 0 : i64, is_stable = true}> ({
  ^bb0(%a: tensor<f32>, %b: tensor<f32>):
    %1 = "stablehlo.compare"(%a, %b) <{comparison_direction = #stablehlo<comparison_direction GT>}> : (tensor<f32>, tensor<f32>) -> tensor<i1>
    "stablehlo.return"(%1) : (tensor<i1>) -> ()
  }) : (tensor<5x2xf32>) -> tensor<5x2xf32>
  %2 = "stablehlo.gather"(%0, %at) <{dimension_numbers = #stablehlo.gather<offset_dims = [1], collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1, 2>}> : (tensor<5x2xf32>, tensor<3x1xi32>) -> tensor<3x2xf32>
  return %2 : tensor<3x2xf32>
}

// -----

// CHECK-LABEL: @already_opf(%named: tensor<f32>)
// CHECK-NEXT: %unused = opf.neg
func.func @already_opf(%named: tensor<f32>) {
  %unused = opf.neg %named : (tensor<f32>) -> tensor<f32>
  return
}

// -----

func.func @main(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{'stablehlo.cbrt' is not supported}}
  %0 = "stablehlo.cbrt"(%x) : (tensor<f32>) -> tensor<f32>
  return %0 : tensor<f32>
}

// -----

func.func @main(%x: tensor<f32>) -> tensor<f32> {
  // expected-error @+1 {{expected StableHLO in generic form}}
  %0 = stablehlo.add %x, %x : tensor<f32>
  return %0 : tensor<f32>
}
