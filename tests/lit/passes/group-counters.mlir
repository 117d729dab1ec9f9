// RUN: opfuse-opt %s -p fuse-elementwise,group-counters --check-each | filecheck %s

!n = tensor<i32>

// The lengths advance last, when nothing else needs their old values.
// CHECK-LABEL: @lengths
// CHECK: opf.cumsum
// CHECK-NEXT: kernel.map %a, %b :
// CHECK-NOT: kernel.map
func.func @lengths(%a: !n {opf.donate}, %b: !n {opf.donate}, %x: tensor<4xf32>) -> (!n, !n, tensor<4xf32>) {
  %one = arith.constant dense<1> : !n
  %0 = opf.add %a, %one : (!n, !n) -> !n
  %1 = opf.add %b, %one : (!n, !n) -> !n
  %2 = opf.cumsum %x {axis = 0} : (tensor<4xf32>) -> tensor<4xf32>
  return %0, %1, %2 : !n, !n, tensor<4xf32>
}

// CHECK-LABEL: @floats
// CHECK-COUNT-2: kernel.map
func.func @floats(%a: tensor<f32>, %b: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
  %0 = opf.neg %a : (tensor<f32>) -> tensor<f32>
  %1 = opf.neg %b : (tensor<f32>) -> tensor<f32>
  return %0, %1 : tensor<f32>, tensor<f32>
}

// CHECK-LABEL: @other_sizes
// CHECK-COUNT-2: kernel.map
func.func @other_sizes(%a: !n, %x: tensor<?xi32>, %y: tensor<?xi32>) -> (tensor<?xi32>, tensor<?xi32>) {
  %0 = opf.add %x, %a : (tensor<?xi32>, !n) -> tensor<?xi32>
  %1 = opf.add %y, %a : (tensor<?xi32>, !n) -> tensor<?xi32>
  return %0, %1 : tensor<?xi32>, tensor<?xi32>
}

// Each length gets its own iota, so its map is like the other's, and one launch finds all the slots.
// CHECK-LABEL: @slots
// CHECK: kernel.map %a, %b,
// CHECK-NOT: kernel.map
func.func @slots(%a: !n, %b: !n) -> (tensor<2xi32>, tensor<2xi32>) {
  %i = opf.iota {axis = 0} : () -> tensor<2xi32>
  %0 = opf.add %i, %a : (tensor<2xi32>, !n) -> tensor<2xi32>
  %1 = opf.add %i, %b : (tensor<2xi32>, !n) -> tensor<2xi32>
  return %0, %1 : tensor<2xi32>, tensor<2xi32>
}
