// A linear layer of compressed-tensors' FP8_DYNAMIC scheme. The weight has a scale for each output feature, and each
// token is quantised with a scale of its own. The product runs on FP8 tensor cores, and both scales move to its epilogue.
// input: x=16x1024
// input: weight=512x1024
func.func @main(%x: tensor<?x?xbf16>, %weight: tensor<?x?xf8E4M3FN>, %weight_scale: tensor<?x1xbf16>)
    -> tensor<?x?xbf16> {
  %least = arith.constant dense<1.0e-12> : tensor<f32>  // so that a row of zeros is not divided by 0
  %largest = arith.constant dense<448.0> : tensor<f32>
  %wide = opf.cast %x : (tensor<?x?xbf16>) -> tensor<?x?xf32>
  %size = opf.abs %wide : (tensor<?x?xf32>) -> tensor<?x?xf32>
  %peak = opf.reduce %size {kind = "max", axes = [1], keepdims} : (tensor<?x?xf32>) -> tensor<?x1xf32>
  %range = opf.max %peak, %least : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %scale = opf.div %range, %largest : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %scaled = opf.div %wide, %scale : (tensor<?x?xf32>, tensor<?x1xf32>) -> tensor<?x?xf32>
  %codes = opf.cast %scaled : (tensor<?x?xf32>) -> tensor<?x?xf8E4M3FN>

  %a = opf.dequantize %codes, %scale {block = [1, 0]} : (tensor<?x?xf8E4M3FN>, tensor<?x1xf32>) -> tensor<?x?xbf16>
  %w = opf.dequantize %weight, %weight_scale {block = [1, 0]}
    : (tensor<?x?xf8E4M3FN>, tensor<?x1xbf16>) -> tensor<?x?xbf16>
  %wt = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %y = opf.matmul %a, %wt : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %y : tensor<?x?xbf16>
}
