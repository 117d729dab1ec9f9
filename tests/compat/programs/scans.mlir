// Scans, sorting and sampling. %ties has equal elements, a NaN and both zeros.
!m = tensor<3x8xf32>
func.func @main(%x: !m, %counts: tensor<6xi8>, %ties: tensor<8xf32>, %logits: tensor<4x16xf32>, %u: tensor<4xf32>,
    %temperature: tensor<4xf32>, %top_k: tensor<4xi32>, %top_p: tensor<4xf32>) -> (!m, !m, !m, tensor<24xf32>,
    tensor<6xi32>, !m, !m, tensor<8xf32>, tensor<8xi32>, !m, tensor<3x8xi32>, tensor<3x3xf32>, tensor<3x3xi32>,
    tensor<4xi32>) {
  %cumsum = opf.cumsum %x {axis = 1} : (!m) -> !m
  %exclusive = opf.cumsum %x {axis = 0, exclusive} : (!m) -> !m
  %reversed = opf.cumsum %x {axis = -1, reverse} : (!m) -> !m
  %flattened = opf.cumsum %x : (!m) -> tensor<24xf32>
  %widened = opf.cumsum %counts {axis = 0} : (tensor<6xi8>) -> tensor<6xi32>
  %cumprod = opf.cumprod %x {axis = 1} : (!m) -> !m
  %both = opf.cumprod %x {axis = 1, exclusive, reverse} : (!m) -> !m
  %sorted, %order = opf.sort %ties {axis = 0} : (tensor<8xf32>) -> (tensor<8xf32>, tensor<8xi32>)
  %falling, %falling_order = opf.sort %x {axis = 0, descending} : (!m) -> (!m, tensor<3x8xi32>)
  %best, %best_order = opf.topk %x {k = 3} : (!m) -> (tensor<3x3xf32>, tensor<3x3xi32>)
  %tokens = opf.sample %logits, %u, %temperature, %top_k, %top_p
    : (tensor<4x16xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<4xf32>) -> tensor<4xi32>
  return %cumsum, %exclusive, %reversed, %flattened, %widened, %cumprod, %both, %sorted, %order, %falling,
    %falling_order, %best, %best_order, %tokens : !m, !m, !m, tensor<24xf32>, tensor<6xi32>, !m, !m, tensor<8xf32>,
    tensor<8xi32>, !m, tensor<3x8xi32>, tensor<3x3xf32>, tensor<3x3xi32>, tensor<4xi32>
}
