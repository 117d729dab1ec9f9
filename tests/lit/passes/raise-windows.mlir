// RUN: opfuse-opt %s -p canonicalize --check-each | filecheck %s

!at = tensor<3x4xi64>
!windows = tensor<5x3x4xf32>

// Only the first is a reduce_window. The second reduces across the windows, and the third leaves the last one out.
// CHECK-LABEL: @unfolded
// CHECK:       opf.reduce_window %x {{.*}}window = [4 : i64], strides = [2 : i64]
// CHECK-NOT:   opf.reduce_window
// CHECK:       opf.reduce {{.*}}"max"
// CHECK:       opf.reduce {{.*}}"min"
func.func @unfolded(%x: tensor<5x9xf32>, %longer: tensor<5x10xf32>) -> (tensor<5x3xf32>, tensor<5x4xf32>, tensor<5x3xf32>) {
  %two = arith.constant dense<2> : tensor<i64>
  %place = opf.iota {axis = 0} : () -> tensor<3x1xi64>
  %tap = opf.iota {axis = 1} : () -> tensor<1x4xi64>
  %start = opf.mul %place, %two : (tensor<3x1xi64>, tensor<i64>) -> tensor<3x1xi64>
  %at = opf.add %start, %tap : (tensor<3x1xi64>, tensor<1x4xi64>) -> !at
  %0 = opf.take %x, %at {axis = 1} : (tensor<5x9xf32>, !at) -> !windows
  %1 = opf.reduce %0 {kind = "sum", axes = [2]} : (!windows) -> tensor<5x3xf32>
  %2 = opf.reduce %0 {kind = "max", axes = [1]} : (!windows) -> tensor<5x4xf32>
  %3 = opf.take %longer, %at {axis = 1} : (tensor<5x10xf32>, !at) -> !windows
  %4 = opf.reduce %3 {kind = "min", axes = [2]} : (!windows) -> tensor<5x3xf32>
  return %1, %2, %4 : tensor<5x3xf32>, tensor<5x4xf32>, tensor<5x3xf32>
}
