"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x8xf32>, tensor<2x1x3x5xi1>, tensor<3x5xf32>, tensor<1x8x2x64xbf16>) -> (tensor<2x3x4x16xf32>, tensor<2x3x4xf32>, tensor<2x3x4x8xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<1x8x2x64xbf16>)}> ({
  ^bb0(%q: tensor<2x3x4x16xf32> loc(unknown), %k: tensor<2x5x2x16xf32> loc(unknown), %v: tensor<2x5x2x16xf32> loc(unknown), %narrow_v: tensor<2x5x2x8xf32> loc(unknown), %visible: tensor<2x1x3x5xi1> loc(unknown), %bias: tensor<3x5xf32> loc(unknown), %half: tensor<1x8x2x64xbf16> loc(unknown)):
    %plain, %lse = "opf.attention"(%q, %k, %v) : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>) -> (tensor<2x3x4x16xf32>, tensor<2x3x4xf32>) loc("attention.mlir":7:3)
    %narrow = "opf.attention"(%q, %k, %narrow_v) <{scale = 1.250000e-01 : f64}> : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x8xf32>) -> tensor<2x3x4x8xf32> loc("attention.mlir":8:3)
    %capped = "opf.attention"(%q, %k, %v) <{softcap = 1.500000e+00 : f64}> : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>) -> tensor<2x3x4x16xf32> loc("attention.mlir":9:3)
    %bottom_right = "opf.attention"(%q, %k, %v) <{causal = "bottom_right"}> : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>) -> tensor<2x3x4x16xf32> loc("attention.mlir":10:3)
    %top_left = "opf.attention"(%q, %k, %v) <{causal = "top_left"}> : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>) -> tensor<2x3x4x16xf32> loc("attention.mlir":11:3)
    %windowed = "opf.attention"(%q, %k, %v) <{causal = "bottom_right", window = 2 : i64}> : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>) -> tensor<2x3x4x16xf32> loc("attention.mlir":12:3)
    %rotated = "opf.attention"(%q, %k, %v) <{rope_theta = 1.000000e+02 : f64}> : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>) -> tensor<2x3x4x16xf32> loc("attention.mlir":13:3)
    %masked = "opf.attention"(%q, %k, %v, %visible) : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>, tensor<2x1x3x5xi1>) -> tensor<2x3x4x16xf32> loc("attention.mlir":14:3)
    %biased = "opf.attention"(%q, %k, %v, %bias) : (tensor<2x3x4x16xf32>, tensor<2x5x2x16xf32>, tensor<2x5x2x16xf32>, tensor<3x5xf32>) -> tensor<2x3x4x16xf32> loc("attention.mlir":15:3)
    %in_bf16 = "opf.attention"(%half, %half, %half) <{causal = "top_left"}> : (tensor<1x8x2x64xbf16>, tensor<1x8x2x64xbf16>, tensor<1x8x2x64xbf16>) -> tensor<1x8x2x64xbf16> loc("attention.mlir":16:3)
    "func.return"(%plain, %lse, %narrow, %capped, %bottom_right, %top_left, %windowed, %rotated, %masked, %biased, %in_bf16) : (tensor<2x3x4x16xf32>, tensor<2x3x4xf32>, tensor<2x3x4x8xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<2x3x4x16xf32>, tensor<1x8x2x64xbf16>) -> () loc("attention.mlir":18:3)
  }) : () -> () loc("attention.mlir":4:1)
}) : () -> () loc(unknown)
