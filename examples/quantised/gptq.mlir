// A linear layer of a GPTQ checkpoint: 4-bit codes of [K, N] in groups of 128, eight to a word along K. The zero points
// are packed along N, and are stored less 1. For the format "gptq_v2", which stores them as they are, drop the add.
// input: x=16x1024
// input: qweight=128x512
// input: qzeros=8x64
// input: scales=8x512
func.func @main(%x: tensor<?x?xf16>, %qweight: tensor<?x?xi32>, %qzeros: tensor<?x?xi32>, %scales: tensor<?x?xf16>)
    -> tensor<?x?xf16> {
  %one = arith.constant dense<1> : tensor<ui8>
  %codes = opf.unpack %qweight {bits = 4, axis = 0} : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %stored = opf.unpack %qzeros {bits = 4, axis = 1} : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %zeros = opf.add %stored, %one : (tensor<?x?xui8>, tensor<ui8>) -> tensor<?x?xui8>
  %w = opf.dequantize %codes, %scales, %zeros {block = [128, 1]}
    : (tensor<?x?xui8>, tensor<?x?xf16>, tensor<?x?xui8>) -> tensor<?x?xf16>
  %y = opf.matmul %x, %w : (tensor<?x?xf16>, tensor<?x?xf16>) -> tensor<?x?xf16>
  return %y : tensor<?x?xf16>
}

// With `desc_act`, g_idx names the group of each k, in any order. This sorts K by group and packs the codes again, which
// is done once if qweight and g_idx are constants. A call then only gathers x.
func.func @act_order(%x: tensor<?x?xf16>, %qweight: tensor<?x?xi32>, %qzeros: tensor<?x?xi32>, %scales: tensor<?x?xf16>,
                     %g_idx: tensor<?xi32>) -> tensor<?x?xf16> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %words = tensor.dim %qweight, %c0 : tensor<?x?xi32>
  %n = tensor.dim %qweight, %c1 : tensor<?x?xi32>
  %shifts = arith.constant dense<[[0], [4], [8], [12], [16], [20], [24], [28]]> : tensor<8x1xi32>
  %groups, %order = opf.sort %g_idx {axis = 0} : (tensor<?xi32>) -> (tensor<?xi32>, tensor<?xi32>)
  %codes = opf.unpack %qweight {bits = 4, axis = 0} : (tensor<?x?xi32>) -> tensor<?x?xui8>
  %sorted = opf.take %codes, %order {axis = 0} : (tensor<?x?xui8>, tensor<?xi32>) -> tensor<?x?xui8>
  %eights = opf.reshape %sorted, %words, %n : (tensor<?x?xui8>, index, index) -> tensor<?x8x?xui8>
  %wide = opf.cast %eights : (tensor<?x8x?xui8>) -> tensor<?x8x?xi32>
  %placed = opf.shift_left %wide, %shifts : (tensor<?x8x?xi32>, tensor<8x1xi32>) -> tensor<?x8x?xi32>
  %packed = opf.reduce %placed {kind = "sum", axes = [1]} : (tensor<?x8x?xi32>) -> tensor<?x?xi32>
  %gathered = opf.take %x, %order {axis = 1} : (tensor<?x?xf16>, tensor<?xi32>) -> tensor<?x?xf16>
  %y = func.call @main(%gathered, %packed, %qzeros, %scales)
    : (tensor<?x?xf16>, tensor<?x?xi32>, tensor<?x?xi32>, tensor<?x?xf16>) -> tensor<?x?xf16>
  return %y : tensor<?x?xf16>
}
