// RUN: opfuse-opt %s --plugin %S/Inputs/plugin_ops.py -p fuse-plugins --check-each | filecheck %s
!m = tensor<4x8xf32>
!v = tensor<4xf32>

// CHECK-LABEL: @gated
// CHECK-NEXT: kernel.plugin %x, %gate {op = "my.center", with = {scale = 2.000000e+00 : f64}}
// CHECK-NEXT: epilogue(%[[OUT:.*]]: f32, %[[MEAN:.*]]: f32, %[[GATE:.*]]: f32)
// CHECK-NEXT: %[[SILU:.*]] = opf.silu %[[GATE]]
// CHECK-NEXT: opf.mul %[[OUT]], %[[SILU]]
// CHECK-NEXT: opf.exp %[[MEAN]]
func.func @gated(%x: !m, %gate: !m) -> (!m, !v) {
  %y, %mean = my.center %x {scale = 2} : (!m) -> (!m, !v)
  %0 = opf.silu %gate : (!m) -> !m
  %1 = opf.mul %y, %0 : (!m, !m) -> !m
  %2 = opf.exp %mean : (!v) -> !v
  return %1, %2 : !m, !v
}

// CHECK-LABEL: @two_results_stay_apart
// CHECK: kernel.yield
// CHECK-NEXT: }
// CHECK-NEXT: opf.add
func.func @two_results_stay_apart(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %y, %mean = my.center %x : (tensor<4x4xf32>) -> (tensor<4x4xf32>, !v)
  %0 = opf.add %y, %mean : (tensor<4x4xf32>, !v) -> tensor<4x4xf32>
  return %0 : tensor<4x4xf32>
}

// A broadcast input would be computed again for each row, and a larger result has no place in the epilogue.
// CHECK-LABEL: @broadcasts
// CHECK-NEXT: opf.exp %row
// CHECK: kernel.yield
// CHECK-NEXT: }
// CHECK-NEXT: opf.sub
func.func @broadcasts(%x: !m, %row: tensor<8xf32>, %more: tensor<2x4x8xf32>) -> tensor<2x4x8xf32> {
  %y, %mean = my.center %x : (!m) -> (!m, !v)
  %0 = opf.exp %row : (tensor<8xf32>) -> tensor<8xf32>
  %1 = opf.add %y, %0 : (!m, tensor<8xf32>) -> !m
  %2 = opf.sub %1, %more : (!m, tensor<2x4x8xf32>) -> tensor<2x4x8xf32>
  return %2 : tensor<2x4x8xf32>
}

// CHECK-LABEL: @no_epilogue
// CHECK: kernel.yield
// CHECK-NEXT: }
// CHECK-NEXT: opf.relu
func.func @no_epilogue(%x: !v) -> !v {
  %0 = my.reverse %x : (!v) -> !v
  %1 = opf.relu %0 : (!v) -> !v
  return %1 : !v
}
