// A linear layer of compressed-tensors' "pack-quantized" format: 4-bit codes in groups of 128, eight to a word along K.
// The codes are stored plus 8. So are the zero points of an asymmetric scheme, which are packed along N.
// input: x=16x1024
// input: weight_packed=512x128
// input: weight_scale=512x8
func.func @main(%x: tensor<?x?xbf16>, %weight_packed: tensor<?x?xi32>, %weight_scale: tensor<?x?xbf16>)
    -> tensor<?x?xbf16> {
  %eight = arith.constant dense<8> : tensor<ui8>
  %codes = opf.unpack %weight_packed {bits = 4, axis = 1} : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %w = opf.dequantize %codes, %weight_scale, %eight {block = [1, 128]}
    : (tensor<?x?xui8>, tensor<?x?xbf16>, tensor<ui8>) -> tensor<?x?xbf16>
  %wt = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %y = opf.matmul %x, %wt : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}

func.func @asymmetric(%x: tensor<?x?xbf16>, %weight_packed: tensor<?x?xi32>, %weight_scale: tensor<?x?xbf16>,
                      %weight_zero_point: tensor<?x?xi32>) -> tensor<?x?xbf16> {
  %codes = opf.unpack %weight_packed {bits = 4, axis = 1} : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %zeros = opf.unpack %weight_zero_point {bits = 4, axis = 0} : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %w = opf.dequantize %codes, %weight_scale, %zeros {block = [1, 128]}
    : (tensor<?x?xui8>, tensor<?x?xbf16>, tensor<?x?xui8>) -> tensor<?x?xbf16>
  %wt = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %y = opf.matmul %x, %wt : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}
