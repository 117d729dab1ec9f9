// RUN: opfuse-opt %s -p to-cuda | filecheck %s

!t = tensor<?x1000xf32>

// CHECK-LABEL: func @softmax_then_cumsum
// CHECK:     launch.spec<rows
// CHECK-NOT: launch.run
func.func @softmax_then_cumsum(%x: !t) -> !t {
  %0 = opf.softmax %x {axis = 1} : (!t) -> !t
  %1 = opf.cumsum %0 {axis = 1} : (!t) -> !t
  return %1 : !t
}

// CHECK-LABEL: func @sort_then_cumsum_then_sum
// CHECK:     launch.spec<rows {{.*}}sorts
// CHECK-NOT: launch.run
func.func @sort_then_cumsum_then_sum(%x: tensor<?x40xf32>) -> tensor<?xf32> {
  %0, %order = opf.sort %x {axis = 1} : (tensor<?x40xf32>) -> (tensor<?x40xf32>, tensor<?x40xi32>)
  %1 = opf.cumsum %0 {axis = 1} : (tensor<?x40xf32>) -> tensor<?x40xf32>
  %2 = opf.reduce %1 {kind = "sum", axes = [1]} : (tensor<?x40xf32>) -> tensor<?xf32>
  return %2 : tensor<?xf32>
}

// CHECK-LABEL: func @other_rows
// CHECK-NOT: launch.spec<rows
func.func @other_rows(%x: tensor<8x9xf32>) -> tensor<8x9xf32> {
  %0 = opf.softmax %x {axis = 1} : (tensor<8x9xf32>) -> tensor<8x9xf32>
  %1 = opf.cumsum %0 {axis = 0} : (tensor<8x9xf32>) -> tensor<8x9xf32>
  return %1 : tensor<8x9xf32>
}

// CHECK-LABEL: func @rows_of_unknown_length
// CHECK-NOT: launch.spec<rows
func.func @rows_of_unknown_length(%x: tensor<8x?xf32>) -> tensor<8x?xf32> {
  %0 = opf.softmax %x {axis = 1} : (tensor<8x?xf32>) -> tensor<8x?xf32>
  %1 = opf.cumsum %0 {axis = 1} : (tensor<8x?xf32>) -> tensor<8x?xf32>
  return %1 : tensor<8x?xf32>
}

// CHECK-LABEL: func @reversed_or_searched
// CHECK-NOT: launch.spec<rows
func.func @reversed_or_searched(%x: !t) -> tensor<?xi64> {
  %0 = opf.cumsum %x {axis = 1, reverse} : (!t) -> !t
  %1 = opf.cumsum %0 {axis = 1} : (!t) -> !t
  %2 = opf.reduce %1 {kind = "argmax", axes = [1]} : (!t) -> tensor<?xi64>
  return %2 : tensor<?xi64>
}
