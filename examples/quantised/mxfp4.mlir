// A linear layer in MXFP4, as gpt-oss stores each expert: blocks of 32 FP4 codes, two to a byte, and for each block a
// byte that stands for a power of two.
// input: x=16x1024
// input: blocks=512x32x16
// input: scales=512x32
func.func @main(%x: tensor<?x?xbf16>, %blocks: tensor<?x?x16xui8>, %scales: tensor<?x?xui8>) -> tensor<?x?xbf16> {
  %fp4 = arith.constant dense<[0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]>
    : tensor<16xbf16>
  // A table of 2^(s - 127) for s below 255, and then NaN. It is folded to a constant.
  %two = arith.constant dense<2.0> : tensor<f32>
  %bias = arith.constant dense<127.0> : tensor<f32>
  %nan = arith.constant dense<0x7FC00000> : tensor<1xf32>
  %biased = opf.iota {axis = 0} : () -> tensor<255xf32>
  %exponents = opf.sub %biased, %bias : (tensor<255xf32>, tensor<f32>) -> tensor<255xf32>
  %powers = opf.pow %two, %exponents : (tensor<f32>, tensor<255xf32>) -> tensor<255xf32>
  %e8m0 = opf.concat %powers, %nan {axis = 0} : (tensor<255xf32>, tensor<1xf32>) -> tensor<256xf32>

  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = tensor.dim %blocks, %c0 : tensor<?x?x16xui8>
  %k = tensor.dim %x, %c1 : tensor<?x?xbf16>
  %fields = opf.unpack %blocks {bits = 4, axis = 2} : (tensor<?x?x16xui8>) -> tensor<?x?x32xui8>
  %codes = opf.reshape %fields, %n, %k : (tensor<?x?x32xui8>, index, index) -> tensor<?x?xui8>
  %values = opf.take %fp4, %codes {axis = 0} : (tensor<16xbf16>, tensor<?x?xui8>) -> tensor<?x?xbf16>
  %factors = opf.take %e8m0, %scales {axis = 0} : (tensor<256xf32>, tensor<?x?xui8>) -> tensor<?x?xf32>
  %w = opf.dequantize %values, %factors {block = [1, 32]} : (tensor<?x?xbf16>, tensor<?x?xf32>) -> tensor<?x?xbf16>
  %wt = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %y = opf.matmul %x, %wt : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}
