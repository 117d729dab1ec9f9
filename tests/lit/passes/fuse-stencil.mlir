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

// Not fused: the addend has more elements than there are windows.
// CHECK-LABEL: @neighbours
// CHECK: kernel.stencil
// CHECK: kernel.map
func.func @neighbours(%x: tensor<8xf32>, %y: tensor<2x7xf32>) -> tensor<2x7xf32> {
  %1 = opf.reduce_window %x {kind = "max", axes = [0], window = [2]} : (tensor<8xf32>) -> tensor<7xf32>
  %2 = opf.add %1, %y : (tensor<7xf32>, tensor<2x7xf32>) -> tensor<2x7xf32>
  return %2 : tensor<2x7xf32>
}

// CHECK-LABEL: @behind_a_reshape
// CHECK:       kernel.stencil
// CHECK:         opf.relu
// CHECK-NOT:   kernel.map
func.func @behind_a_reshape(%x: tensor<2x1x8xf32>) -> tensor<2x4xf32> {
  %0 = opf.reduce_window %x {kind = "max", axes = [2], window = [2], strides = [2]} : (tensor<2x1x8xf32>) -> tensor<2x1x4xf32>
  %1 = opf.reshape %0 : (tensor<2x1x4xf32>) -> tensor<2x4xf32>
  %2 = opf.relu %1 : (tensor<2x4xf32>) -> tensor<2x4xf32>
  return %2 : tensor<2x4xf32>
}

// Not moved: the reshaped result is wanted too.
// CHECK-LABEL: @reshape_also_returned
// CHECK:       kernel.stencil
// CHECK:       kernel.map
func.func @reshape_also_returned(%x: tensor<2x1x8xf32>) -> (tensor<2x4xf32>, tensor<2x4xf32>) {
  %0 = opf.reduce_window %x {kind = "max", axes = [2], window = [2], strides = [2]} : (tensor<2x1x8xf32>) -> tensor<2x1x4xf32>
  %1 = opf.reshape %0 : (tensor<2x1x4xf32>) -> tensor<2x4xf32>
  %2 = opf.relu %1 : (tensor<2x4xf32>) -> tensor<2x4xf32>
  return %1, %2 : tensor<2x4xf32>, tensor<2x4xf32>
}

// CHECK-LABEL: @prologue
// CHECK-NEXT:  kernel.stencil %x, %bias
// CHECK-NEXT:  prologue(
// CHECK-NEXT:    opf.add
// CHECK-NEXT:    opf.relu
// CHECK-NOT:   kernel.map
func.func @prologue(%x: !x, %bias: tensor<4xf32>) -> !x {
  %0 = opf.add %x, %bias : (!x, tensor<4xf32>) -> !x
  %1 = opf.relu %0 : (!x) -> !x
  %2 = opf.reduce_window %1 {kind = "max", axes = [0], window = [2], strides = [2]} : (!x) -> !x
  return %2 : !x
}

// No prologue: each erf would be computed many times, a search must see rounded values, and integers are no floats.
// CHECK-LABEL: @no_prologue(
// CHECK-NOT:   prologue(
func.func @no_prologue(%x: !x, %whole: tensor<?x4xi32>) -> (!x, tensor<?x4xi32>, !x) {
  %0 = opf.erf %x : (!x) -> !x
  %1 = opf.reduce_window %0 {kind = "sum", axes = [0], window = [31]} : (!x) -> !x
  %2 = opf.exp %x : (!x) -> !x
  %3 = opf.reduce_window %2 {kind = "argmax", axes = [0], window = [2]} : (!x) -> tensor<?x4xi32>
  %4 = opf.cast %whole : (tensor<?x4xi32>) -> !x
  %5 = opf.reduce_window %4 {kind = "max", axes = [0], window = [2]} : (!x) -> !x
  return %1, %3, %5 : !x, tensor<?x4xi32>, !x
}

// Small windows are gathered by the kernel that reads them, and an extreme repeats an element in place of the padding.
// CHECK-LABEL: @pooled_rows
// CHECK-NOT:   kernel.stencil
// CHECK:       kernel.reduce
// CHECK-COUNT-3: kernel.load
func.func @pooled_rows(%x: tensor<4x21xf32>) -> tensor<4x11xf32> {
  %0 = opf.reduce_window %x {kind = "max", axes = [1], window = [3], strides = [2], padding = [1, 1]} : (tensor<4x21xf32>) -> tensor<4x11xf32>
  %1 = opf.softmax %0 {axis = 1} : (tensor<4x11xf32>) -> tensor<4x11xf32>
  return %1 : tensor<4x11xf32>
}

// The prologue's value in the padding does not count.
// CHECK-LABEL: @pooled_and_transposed
// CHECK-NOT:   kernel.stencil
// CHECK:       opf.select
// CHECK-NOT:   opf.transpose
func.func @pooled_and_transposed(%x: tensor<4x21xf32>, %y: tensor<21xf32>) -> tensor<21x4xf32> {
  %0 = opf.add %x, %y : (tensor<4x21xf32>, tensor<21xf32>) -> tensor<4x21xf32>
  %e = opf.exp %0 : (tensor<4x21xf32>) -> tensor<4x21xf32>
  %1 = opf.reduce_window %e {kind = "sum", axes = [1], window = [3], padding = [1, 1]} : (tensor<4x21xf32>) -> tensor<4x21xf32>
  %2 = opf.transpose %1 {perm = [1, 0]} : (tensor<4x21xf32>) -> tensor<21x4xf32>
  return %2 : tensor<21x4xf32>
}

// Not unrolled: the window is long.
// CHECK-LABEL: @long_windows_transposed
// CHECK:       kernel.stencil
func.func @long_windows_transposed(%x: tensor<4x60xf32>) -> tensor<21x4xf32> {
  %0 = opf.reduce_window %x {kind = "sum", axes = [1], window = [40]} : (tensor<4x60xf32>) -> tensor<4x21xf32>
  %1 = opf.transpose %0 {perm = [1, 0]} : (tensor<4x21xf32>) -> tensor<21x4xf32>
  return %1 : tensor<21x4xf32>
}

// Many rows of three windows each are gathered. Few of them stay a stencil.
// CHECK-LABEL: @short_rows_of_windows
// CHECK:       kernel.map %x
// CHECK:       kernel.stencil %y
func.func @short_rows_of_windows(%x: tensor<50000x7xi8>, %y: tensor<5x7xi8>) -> (tensor<50000x3xi8>, tensor<5x3xi8>) {
  %0 = opf.reduce_window %x {kind = "max", axes = [1], window = [2], strides = [2]} : (tensor<50000x7xi8>) -> tensor<50000x3xi8>
  %1 = opf.reduce_window %y {kind = "max", axes = [1], window = [2], strides = [2]} : (tensor<5x7xi8>) -> tensor<5x3xi8>
  return %0, %1 : tensor<50000x3xi8>, tensor<5x3xi8>
}
