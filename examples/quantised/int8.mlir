// A linear layer with int8 weights and a scale for each output feature, as torchao's weight-only int8 and
// compressed-tensors' "int-quantized" store them. The scale moves to the epilogue.
// input: x=16x1024
// input: weight=512x1024
func.func @main(%x: tensor<?x?xbf16>, %weight: tensor<?x?xi8>, %weight_scale: tensor<?x1xbf16>) -> tensor<?x?xbf16> {
  %w = opf.dequantize %weight, %weight_scale {block = [1, 0]} : (tensor<?x?xi8>, tensor<?x1xbf16>) -> tensor<?x?xbf16>
  %wt = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %y = opf.matmul %x, %wt : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}
