// Dense attention, with each option. Four heads share two KV heads, and there are more keys than queries.
!q = tensor<2x3x4x16xf32>
!k = tensor<2x5x2x16xf32>
func.func @main(%q: !q, %k: !k, %v: !k, %narrow_v: tensor<2x5x2x8xf32>, %visible: tensor<2x1x3x5xi1>,
    %bias: tensor<3x5xf32>, %half: tensor<1x8x2x64xbf16>) -> (!q, tensor<2x3x4xf32>, tensor<2x3x4x8xf32>, !q, !q, !q,
    !q, !q, !q, !q, tensor<1x8x2x64xbf16>) {
  %plain, %lse = opf.attention %q, %k, %v : (!q, !k, !k) -> (!q, tensor<2x3x4xf32>)
  %narrow = opf.attention %q, %k, %narrow_v {scale = 0.125} : (!q, !k, tensor<2x5x2x8xf32>) -> tensor<2x3x4x8xf32>
  %capped = opf.attention %q, %k, %v {softcap = 1.5} : (!q, !k, !k) -> !q
  %bottom_right = opf.attention %q, %k, %v {causal = "bottom_right"} : (!q, !k, !k) -> !q
  %top_left = opf.attention %q, %k, %v {causal = "top_left"} : (!q, !k, !k) -> !q
  %windowed = opf.attention %q, %k, %v {causal = "bottom_right", window = 2} : (!q, !k, !k) -> !q
  %rotated = opf.attention %q, %k, %v {rope_theta = 100.0} : (!q, !k, !k) -> !q
  %masked = opf.attention %q, %k, %v, %visible : (!q, !k, !k, tensor<2x1x3x5xi1>) -> !q
  %biased = opf.attention %q, %k, %v, %bias : (!q, !k, !k, tensor<3x5xf32>) -> !q
  %in_bf16 = opf.attention %half, %half, %half {causal = "top_left"}
    : (tensor<1x8x2x64xbf16>, tensor<1x8x2x64xbf16>, tensor<1x8x2x64xbf16>) -> tensor<1x8x2x64xbf16>
  return %plain, %lse, %narrow, %capped, %bottom_right, %top_left, %windowed, %rotated, %masked, %biased, %in_bf16 : !q,
    tensor<2x3x4xf32>, tensor<2x3x4x8xf32>, !q, !q, !q, !q, !q, !q, !q, tensor<1x8x2x64xbf16>
}
