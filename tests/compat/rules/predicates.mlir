// The operands that test_rules.py asks each predicate about.
!m = tensor<?x8xf32>
func.func @main(%x: !m, %row: tensor<8xf32>, %ids: tensor<4xi32>) -> (!m, !m) {
  %two = arith.constant dense<2.0> : tensor<f32>
  %list = arith.constant dense<[1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]> : tensor<8xf32>
  %shared = opf.add %x, %list : (!m, tensor<8xf32>) -> !m
  %scaled = opf.mul %shared, %two : (!m, tensor<f32>) -> !m
  %floats = opf.cast %ids : (tensor<4xi32>) -> tensor<4xf32>
  %longer = opf.concat %floats, %floats {axis = 0} : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  %normed = opf.layer_norm %scaled, %row, %longer {eps = 0.5} : (!m, tensor<8xf32>, tensor<8xf32>) -> !m
  return %normed, %shared : !m, !m
}
