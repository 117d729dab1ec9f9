// A product, a bias, an activation and a residual: one kernel.
// input: x=3x8
!m = tensor<?x8xf32>
func.func @main(%x: !m, %w: tensor<8x8xf32>, %bias: tensor<8xf32>) -> !m {
  %product = opf.matmul %x, %w : (!m, tensor<8x8xf32>) -> !m
  %biased = opf.add %product, %bias : (!m, tensor<8xf32>) -> !m
  %active = opf.relu %biased : (!m) -> !m
  %out = opf.add %active, %x : (!m, !m) -> !m
  return %out : !m
}
