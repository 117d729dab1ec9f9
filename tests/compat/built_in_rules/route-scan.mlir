// Each function is named after a rule of the pass route-scan, and makes that rule fire.
!m = tensor<4x8xf32>

func.func @cumsum_to_scan(%x: !m) -> !m {
  %y = opf.cumsum %x {axis = 1} : (!m) -> !m
  return %y : !m
}

func.func @cumprod_to_scan(%x: !m) -> !m {
  %y = opf.cumprod %x {axis = 1} : (!m) -> !m
  return %y : !m
}

func.func @sort_to_kernel(%x: !m) -> (!m, tensor<4x8xi32>) {
  %y, %order = opf.sort %x {axis = 1} : (!m) -> (!m, tensor<4x8xi32>)
  return %y, %order : !m, tensor<4x8xi32>
}

func.func @topk_to_sort(%x: !m) -> (tensor<4x2xf32>, tensor<4x2xi32>) {
  %y, %order = opf.topk %x {k = 2} : (!m) -> (tensor<4x2xf32>, tensor<4x2xi32>)
  return %y, %order : tensor<4x2xf32>, tensor<4x2xi32>
}

func.func @sample_to_kernel(%logits: !m, %u: tensor<4xf32>, %temperature: tensor<4xf32>, %top_k: tensor<4xi32>,
    %top_p: tensor<4xf32>) -> tensor<4xi32> {
  %y = opf.sample %logits, %u, %temperature, %top_k, %top_p
    : (!m, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<4xf32>) -> tensor<4xi32>
  return %y : tensor<4xi32>
}
