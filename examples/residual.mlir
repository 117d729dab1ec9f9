// A linear layer with a bias, a GELU and a residual: one kernel.
// input: x=512x1024
!rows = tensor<?x1024xbf16>
func.func @main(%x: !rows, %w: tensor<1024x1024xbf16>, %bias: tensor<1024xbf16>) -> !rows {
  %0 = opf.matmul %x, %w : (!rows, tensor<1024x1024xbf16>) -> !rows
  %1 = opf.add %0, %bias : (!rows, tensor<1024xbf16>) -> !rows
  %2 = opf.gelu %1 : (!rows) -> !rows
  %3 = opf.add %2, %x : (!rows, !rows) -> !rows
  return %3 : !rows
}
