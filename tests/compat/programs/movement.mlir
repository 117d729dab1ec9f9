// Every op that moves data. Some indices are out of range: they read 0 and write nothing.
!m = tensor<4x6xf32>
func.func @main(%x: !m, %y: tensor<4x2xf32>, %row: tensor<6xf32>, %rows: tensor<3xi32>, %along: tensor<4x2xi32>,
    %updates: tensor<3x6xf32>) -> (tensor<2x12xf32>, tensor<2x3x6xf32>, tensor<6x4xf32>, tensor<4x3xf32>,
    tensor<3x6xf32>, tensor<4x2xf32>, tensor<4x3xf32>, !m, tensor<4x14xf32>, tensor<2x3xi32>, tensor<3x6xf32>,
    tensor<4x2xf32>, !m) {
  %reshaped = opf.reshape %x : (!m) -> tensor<2x12xf32>
  %spread = opf.broadcast %row : (tensor<6xf32>) -> tensor<2x3x6xf32>
  %turned = opf.transpose %x {perm = [1, 0]} : (!m) -> tensor<6x4xf32>
  %middle = opf.slice %x {axis = 1, start = 1, stop = 4} : (!m) -> tensor<4x3xf32>
  %tail = opf.slice %x {axis = 0, start = -3} : (!m) -> tensor<3x6xf32>
  %head = opf.slice %x {axis = -1, stop = 2} : (!m) -> tensor<4x2xf32>
  %even = opf.slice %x {axis = 1, step = 2} : (!m) -> tensor<4x3xf32>
  %backwards = opf.slice %x {axis = 0, step = -1} : (!m) -> !m
  %joined = opf.concat %x, %y, %x {axis = 1} : (!m, tensor<4x2xf32>, !m) -> tensor<4x14xf32>
  %counted = opf.iota {axis = 1} : () -> tensor<2x3xi32>
  %taken = opf.take %x, %rows {axis = 0} : (!m, tensor<3xi32>) -> tensor<3x6xf32>
  %gathered = opf.take_along %x, %along {axis = 1} : (!m, tensor<4x2xi32>) -> tensor<4x2xf32>
  %written = opf.put %x, %rows, %updates {axis = 0} : (!m, tensor<3xi32>, tensor<3x6xf32>) -> !m
  return %reshaped, %spread, %turned, %middle, %tail, %head, %even, %backwards, %joined, %counted, %taken, %gathered,
    %written : tensor<2x12xf32>, tensor<2x3x6xf32>, tensor<6x4xf32>, tensor<4x3xf32>, tensor<3x6xf32>, tensor<4x2xf32>,
    tensor<4x3xf32>, !m, tensor<4x14xf32>, tensor<2x3xi32>, tensor<3x6xf32>, tensor<4x2xf32>, !m
}
