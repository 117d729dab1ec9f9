// A linear layer of DeepSeek-V3's and Qwen3's FP8 checkpoints. The weight has a scale for each block of 128 x 128, which
// multiplies, despite its name. Each token is quantised in groups of 128.
// input: x=16x1024
// input: weight=512x1024
// input: weight_scale_inv=4x8
func.func @main(%x: tensor<?x?xbf16>, %weight: tensor<?x?xf8E4M3FN>, %weight_scale_inv: tensor<?x?xf32>)
    -> tensor<?x?xbf16> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %tokens = tensor.dim %x, %c0 : tensor<?x?xbf16>
  %k = tensor.dim %x, %c1 : tensor<?x?xbf16>
  %count = tensor.dim %weight_scale_inv, %c1 : tensor<?x?xf32>
  %least = arith.constant dense<1.0e-4> : tensor<f32>  // so that a group of zeros is not divided by 0
  %largest = arith.constant dense<448.0> : tensor<f32>
  %groups = opf.reshape %x, %tokens, %count : (tensor<?x?xbf16>, index, index) -> tensor<?x?x128xbf16>
  %wide = opf.cast %groups : (tensor<?x?x128xbf16>) -> tensor<?x?x128xf32>
  %size = opf.abs %wide : (tensor<?x?x128xf32>) -> tensor<?x?x128xf32>
  %peak = opf.reduce %size {kind = "max", axes = [2], keepdims} : (tensor<?x?x128xf32>) -> tensor<?x?x1xf32>
  %range = opf.max %peak, %least : (tensor<?x?x1xf32>, tensor<f32>) -> tensor<?x?x1xf32>
  %scale = opf.div %range, %largest : (tensor<?x?x1xf32>, tensor<f32>) -> tensor<?x?x1xf32>
  %scaled = opf.div %wide, %scale : (tensor<?x?x128xf32>, tensor<?x?x1xf32>) -> tensor<?x?x128xf32>
  %grouped = opf.cast %scaled : (tensor<?x?x128xf32>) -> tensor<?x?x128xf8E4M3FN>
  %codes = opf.reshape %grouped, %tokens, %k : (tensor<?x?x128xf8E4M3FN>, index, index) -> tensor<?x?xf8E4M3FN>
  %scales = opf.reshape %scale, %tokens, %count : (tensor<?x?x1xf32>, index, index) -> tensor<?x?xf32>

  %a = opf.dequantize %codes, %scales {block = [1, 128]} : (tensor<?x?xf8E4M3FN>, tensor<?x?xf32>) -> tensor<?x?xbf16>
  %w = opf.dequantize %weight, %weight_scale_inv {block = [128, 128]}
    : (tensor<?x?xf8E4M3FN>, tensor<?x?xf32>) -> tensor<?x?xbf16>
  %wt = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %y = opf.matmul %a, %wt : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}

// With the scale format "ue8m0", a scale is a byte s that stands for 2^(s - 127).
func.func @e8m0(%x: tensor<?x?xbf16>, %weight: tensor<?x?xf8E4M3FN>, %weight_scale_inv: tensor<?x?xui8>)
    -> tensor<?x?xbf16> {
  %two = arith.constant dense<2.0> : tensor<f32>
  %bias = arith.constant dense<127.0> : tensor<f32>
  %biased = opf.iota {axis = 0} : () -> tensor<255xf32>
  %exponents = opf.sub %biased, %bias : (tensor<255xf32>, tensor<f32>) -> tensor<255xf32>
  %powers = opf.pow %two, %exponents : (tensor<f32>, tensor<255xf32>) -> tensor<255xf32>
  %scales = opf.take %powers, %weight_scale_inv {axis = 0} : (tensor<255xf32>, tensor<?x?xui8>) -> tensor<?x?xf32>
  %y = func.call @main(%x, %weight, %scales)
    : (tensor<?x?xbf16>, tensor<?x?xf8E4M3FN>, tensor<?x?xf32>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}
