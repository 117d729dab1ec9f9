// A linear layer in bitsandbytes' NF4, a format that opfuse has no code for. Each 4-bit code picks one of 16 values, and
// each 64 codes share a scale. A byte holds two codes, the first in its high half.
// input: x=16x1024
// input: weight=512x512
// input: absmax=512x16
func.func @main(%x: tensor<?x?xbf16>, %weight: tensor<?x?xui8>, %absmax: tensor<?x?xf32>, %quant_map: tensor<16xf32>)
    -> tensor<?x?xbf16> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = tensor.dim %weight, %c0 : tensor<?x?xui8>
  %bytes = tensor.dim %weight, %c1 : tensor<?x?xui8>
  %k = tensor.dim %x, %c1 : tensor<?x?xbf16>
  %fields = opf.unpack %weight {bits = 4, axis = 1} : (tensor<?x?xui8>) -> tensor<?x?xui8>
  %pairs = opf.reshape %fields, %n, %bytes : (tensor<?x?xui8>, index, index) -> tensor<?x?x2xui8>
  %swapped = opf.slice %pairs {axis = 2, step = -1} : (tensor<?x?x2xui8>) -> tensor<?x?x2xui8>
  %codes = opf.reshape %swapped, %n, %k : (tensor<?x?x2xui8>, index, index) -> tensor<?x?xui8>
  %values = opf.take %quant_map, %codes {axis = 0} : (tensor<16xf32>, tensor<?x?xui8>) -> tensor<?x?xf32>
  %w = opf.dequantize %values, %absmax {block = [1, 64]} : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xbf16>
  %wt = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %y = opf.matmul %x, %wt : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}
