// RUN: opfuse-opt %s -p fuse-elementwise,dce | filecheck %s
// These are too large for --check-each. tests/gpu/test_reduce.py checks the values.

// A large result is not stored for a slice, a concat or a sum of other axes. They read x again, with its folds.
// CHECK-LABEL: @readers_of_large_rows
// CHECK:       kernel.reduce %x {{.*}} -> (tensor<8192x1xf32>, tensor<8192x1xf32>)
// CHECK:       kernel.map {{.*}} -> tensor<8192x127xf32>
// CHECK:       kernel.reduce %y {{.*}} -> (tensor<8192x1xf32>, tensor<8192x1xf32>)
// CHECK:       kernel.map {{.*}} -> tensor<8193x128xf32>
// CHECK:       kernel.reduce %z {{.*}} -> (tensor<8192x1xf32>, tensor<8192x1xf32>)
// CHECK-NOT:   kernel.map
// CHECK:       kernel.reduce {{.*}} -> tensor<1x128xf32>
!large = tensor<8192x128xf32>
func.func @readers_of_large_rows(%x: !large, %y: !large, %z: !large, %row: tensor<1x128xf32>)
    -> (tensor<8192x127xf32>, tensor<8193x128xf32>, tensor<128xf32>) {
  %0 = opf.softmax %x {axis = 1} : (!large) -> !large
  %1 = opf.slice %0 {axis = 1, start = 1} : (!large) -> tensor<8192x127xf32>
  %2 = opf.softmax %y {axis = 1} : (!large) -> !large
  %3 = opf.concat %2, %row {axis = 0} : (!large, tensor<1x128xf32>) -> tensor<8193x128xf32>
  %4 = opf.softmax %z {axis = 1} : (!large) -> !large
  %5 = opf.reduce %4 {kind = "sum", axes = [0]} : (!large) -> tensor<128xf32>
  return %1, %3, %5 : tensor<8192x127xf32>, tensor<8193x128xf32>, tensor<128xf32>
}

// It is stored if it is small, or if its rows are so short that their folds would take much room.
// CHECK-LABEL: @stored_rows
// CHECK:       kernel.reduce %x {{.*}} -> tensor<64x128xf32>
// CHECK:       kernel.reduce %y {{.*}} -> tensor<131072x8xf32>
func.func @stored_rows(%x: tensor<64x128xf32>, %y: tensor<131072x8xf32>) -> (tensor<128xf32>, tensor<8xf32>) {
  %0 = opf.softmax %x {axis = 1} : (tensor<64x128xf32>) -> tensor<64x128xf32>
  %1 = opf.reduce %0 {kind = "sum", axes = [0]} : (tensor<64x128xf32>) -> tensor<128xf32>
  %2 = opf.softmax %y {axis = 1} : (tensor<131072x8xf32>) -> tensor<131072x8xf32>
  %3 = opf.reduce %2 {kind = "sum", axes = [0]} : (tensor<131072x8xf32>) -> tensor<8xf32>
  return %1, %3 : tensor<128xf32>, tensor<8xf32>
}
