// RUN: opfuse-opt %s -p to-kernels --check-each | filecheck %s
// A reduction of fewer than eight points that its reader cannot take in becomes a map, which it can.

// CHECK-LABEL: @repeated_sums
// CHECK-NOT:   kernel.reduce
// CHECK:       kernel.map {{.*}} -> tensor<3x50xf32>
// CHECK-NOT:   kernel.map
func.func @repeated_sums(%x: tensor<2x50xf32>) -> tensor<3x50xf32> {
  %0 = opf.reduce %x {kind = "sum", axes = [0]} : (tensor<2x50xf32>) -> tensor<50xf32>
  %1 = opf.broadcast %0 : (tensor<50xf32>) -> tensor<3x50xf32>
  return %1 : tensor<3x50xf32>
}

// Each point repeats the folds of its row.
// CHECK-LABEL: @softmax_then_columns
// CHECK-NOT:   kernel.map
// CHECK:       kernel.reduce %x, {{.*}} -> tensor<1x5xf32>
// CHECK-NOT:   kernel.reduce
func.func @softmax_then_columns(%x: tensor<40x5xf32>) -> tensor<5xf32> {
  %0 = opf.softmax %x {axis = 1} : (tensor<40x5xf32>) -> tensor<40x5xf32>
  %1 = opf.reduce %0 {kind = "max", axes = [0]} : (tensor<40x5xf32>) -> tensor<5xf32>
  return %1 : tensor<5xf32>
}

// With so many inputs, it gathers the row's elements instead of slicing them.
// CHECK-LABEL: @norm_then_concat
// CHECK-NOT:   kernel.reduce
// CHECK:       kernel.map {{.*}} -> tensor<9x10xf32>
// CHECK-NOT:   kernel.map
func.func @norm_then_concat(%x: tensor<9x7xf32>, %w: tensor<7xf32>, %y: tensor<9x3xf32>) -> tensor<9x10xf32> {
  %0 = opf.rms_norm %x, %w {eps = 1.0e-05 : f32} : (tensor<9x7xf32>, tensor<7xf32>) -> tensor<9x7xf32>
  %1 = opf.concat %0, %y {axis = 1} : (tensor<9x7xf32>, tensor<9x3xf32>) -> tensor<9x10xf32>
  return %1 : tensor<9x10xf32>
}

// These stay: nothing reads the first, the second has longer rows, and the third is a search.
// CHECK-LABEL:   @reductions
// CHECK-COUNT-3: kernel.reduce
func.func @reductions(%x: tensor<40x5xf32>, %y: tensor<40x9xf32>, %z: tensor<40x5xf32>)
    -> (tensor<40x5xf32>, tensor<80x9xf32>, tensor<3x40xi64>) {
  %0 = opf.softmax %x {axis = 1} : (tensor<40x5xf32>) -> tensor<40x5xf32>
  %1 = opf.softmax %y {axis = 1} : (tensor<40x9xf32>) -> tensor<40x9xf32>
  %2 = opf.concat %1, %y {axis = 0} : (tensor<40x9xf32>, tensor<40x9xf32>) -> tensor<80x9xf32>
  %3 = opf.reduce %z {kind = "argmax", axes = [1]} : (tensor<40x5xf32>) -> tensor<40xi64>
  %4 = opf.broadcast %3 : (tensor<40xi64>) -> tensor<3x40xi64>
  return %0, %2, %4 : tensor<40x5xf32>, tensor<80x9xf32>, tensor<3x40xi64>
}
