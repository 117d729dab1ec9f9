!m = tensor<64x64xf32>
func.func @main(%x: !m, %w: !m, %scale: tensor<64x1xf32>) -> !m {
  %0 = opf.mul %x, %scale : (!m, tensor<64x1xf32>) -> !m
  %1 = opf.matmul %0, %w : (!m, !m) -> !m
  %2 = opf.relu %1 : (!m) -> !m
  return %2 : !m
}
