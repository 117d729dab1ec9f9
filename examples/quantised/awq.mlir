// A linear layer of an AWQ checkpoint: 4-bit codes of [K, N] in groups of 128. Codes and zero points are packed along N.
// input: x=16x1024
// input: qweight=1024x64
// input: qzeros=8x64
// input: scales=8x512
func.func @main(%x: tensor<?x?xf16>, %qweight: tensor<?x?xi32>, %qzeros: tensor<?x?xi32>, %scales: tensor<?x?xf16>)
    -> tensor<?x?xf16> {
  %codes = func.call @columns(%qweight) : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %zeros = func.call @columns(%qzeros) : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %w = opf.dequantize %codes, %scales, %zeros {block = [128, 1]}
    : (tensor<?x?xui8>, tensor<?x?xf16>, tensor<?x?xui8>) -> tensor<?x?xf16>
  %y = opf.matmul %x, %w : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf16>
  return %y : tensor<?x?xf16>
}

// Columns 0 to 7 are the fields 0, 4, 1, 5, 2, 6, 3 and 7 of a word: its fields as a 2 x 4 matrix, transposed.
func.func private @columns(%words: tensor<?x?xi32>) -> tensor<?x?xui8> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %fields = opf.unpack %words {bits = 4, axis = 1} : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %rows = tensor.dim %words, %c0 : tensor<?x?xi32>
  %count = tensor.dim %words, %c1 : tensor<?x?xi32>
  %n = tensor.dim %fields, %c1 : tensor<?x?xui8>
  %grid = opf.reshape %fields, %rows, %count : (tensor<?x?xui8>, index, index) -> tensor<?x?x2x4xui8>
  %turned = opf.transpose %grid {perm = [0, 1, 3, 2]} : (tensor<?x?x2x4xui8>) -> tensor<?x?x4x2xui8>
  %codes = opf.reshape %turned, %rows, %n : (tensor<?x?x4x2xui8>, index, index) -> tensor<?x?xui8>
  return %codes : tensor<?x?xui8>
}
