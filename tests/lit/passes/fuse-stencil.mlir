// RUN: opfuse-opt %s -p fuse-elementwise --check-each | filecheck %s

!x = tensor<?x4xf32>

// CHECK-LABEL: @epilogue
// CHECK-NEXT: kernel.stencil %x, %w, %bias {{.*}}weighted
// CHECK-NEXT: epilogue(
// CHECK-NEXT:   opf.add
// CHECK-NEXT:   opf.silu
// CHECK-NOT:  kernel.map
func.func @epilogue(%x: !x, %w: tensor<3x4xf32>, %bias: tensor<4xf32>) -> !x {
  %0 = opf.reduce_window %x, %w {kind = "sum", axes = [0], window = [3], padding = [2, 0]} : (!x, tensor<3x4xf32>) -> !x
  %1 = opf.add %0, %bias : (!x, tensor<4xf32>) -> !x
  %2 = opf.silu %1 : (!x) -> !x
  return %2 : !x
}

// Not fused: work before the windows would be repeated, and the addend has more elements than there are windows.
// CHECK-LABEL: @neighbours
// CHECK: kernel.map
// CHECK: kernel.stencil
// CHECK: kernel.map
func.func @neighbours(%x: tensor<8xf32>, %y: tensor<2x7xf32>) -> tensor<2x7xf32> {
  %0 = opf.exp %x : (tensor<8xf32>) -> tensor<8xf32>
  %1 = opf.reduce_window %0 {kind = "max", axes = [0], window = [2]} : (tensor<8xf32>) -> tensor<7xf32>
  %2 = opf.add %1, %y : (tensor<7xf32>, tensor<2x7xf32>) -> tensor<2x7xf32>
  return %2 : tensor<2x7xf32>
}
