// Each function is named after a rule of the pass fuse-gemm, and makes that rule fire.
!m = tensor<4x8xf32>
!w = tensor<8x8xf32>

func.func @matmul_to_gemm(%x: !m, %w: !w) -> !m {
  %y = opf.matmul %x, %w : (!m, !w) -> !m
  return %y : !m
}

func.func @pair_products(%x: !m, %gate: !w, %up: !w) -> !m {
  %a = opf.matmul %x, %gate : (!m, !w) -> !m
  %b = opf.matmul %x, %up : (!m, !w) -> !m
  %y = opf.mul %a, %b : (!m, !m) -> !m
  return %y : !m
}

func.func @grow_epilogue(%x: !m, %w: !w) -> !m {
  %product = opf.matmul %x, %w : (!m, !w) -> !m
  %y = opf.relu %product : (!m) -> !m
  return %y : !m
}

func.func @grow_shared_epilogue(%x: !m, %w: !w) -> (!m, !m) {
  %product = opf.matmul %x, %w : (!m, !w) -> !m
  %y = opf.relu %product : (!m) -> !m
  return %product, %y : !m, !m
}

func.func @hoist_over_reshape(%x: !m, %w: !w) -> tensor<2x2x8xf32> {
  %product = opf.matmul %x, %w : (!m, !w) -> !m
  %reshaped = opf.reshape %product : (!m) -> tensor<2x2x8xf32>
  %y = opf.relu %reshaped : (tensor<2x2x8xf32>) -> tensor<2x2x8xf32>
  return %y : tensor<2x2x8xf32>
}

func.func @unflatten_product(%x: !m, %w: !w, %positions: tensor<2x8xf32>) -> tensor<2x2x8xf32> {
  %product = opf.matmul %x, %w : (!m, !w) -> !m
  %reshaped = opf.reshape %product : (!m) -> tensor<2x2x8xf32>
  %y = opf.add %reshaped, %positions : (tensor<2x2x8xf32>, tensor<2x8xf32>) -> tensor<2x2x8xf32>
  return %y : tensor<2x2x8xf32>
}

func.func @rope_in_epilogue(%x: !m, %w: tensor<8x16xf32>, %positions: tensor<4xi32>) -> tensor<4x2x8xf32> {
  %product = opf.matmul %x, %w : (!m, tensor<8x16xf32>) -> tensor<4x16xf32>
  %heads = opf.reshape %product : (tensor<4x16xf32>) -> tensor<4x2x8xf32>
  %y = opf.rope %heads, %positions {theta = 100.0} : (tensor<4x2x8xf32>, tensor<4xi32>) -> tensor<4x2x8xf32>
  return %y : tensor<4x2x8xf32>
}

func.func @rotate_half_in_epilogue(%x: !m, %w: tensor<8x16xf32>) -> tensor<4x2x8xf32> {
  %product = opf.matmul %x, %w : (!m, tensor<8x16xf32>) -> tensor<4x16xf32>
  %heads = opf.reshape %product : (tensor<4x16xf32>) -> tensor<4x2x8xf32>
  %low = opf.slice %heads {axis = 2, stop = 4} : (tensor<4x2x8xf32>) -> tensor<4x2x4xf32>
  %high = opf.slice %heads {axis = 2, start = 4} : (tensor<4x2x8xf32>) -> tensor<4x2x4xf32>
  %negated = opf.neg %high : (tensor<4x2x4xf32>) -> tensor<4x2x4xf32>
  %y = opf.concat %negated, %low {axis = 2} : (tensor<4x2x4xf32>, tensor<4x2x4xf32>) -> tensor<4x2x8xf32>
  return %y : tensor<4x2x8xf32>
}

func.func @append_in_epilogue(%x: !m, %w: tensor<8x16xf32>, %cache: tensor<6x2x8xf32>) -> tensor<6x2x8xf32> {
  %slots = arith.constant dense<[5, 0, 2, 3]> : tensor<4xi32>
  %product = opf.matmul %x, %w : (!m, tensor<8x16xf32>) -> tensor<4x16xf32>
  %heads = opf.reshape %product : (tensor<4x16xf32>) -> tensor<4x2x8xf32>
  %y = opf.put %cache, %slots, %heads {axis = 0}
    : (tensor<6x2x8xf32>, tensor<4xi32>, tensor<4x2x8xf32>) -> tensor<6x2x8xf32>
  return %y : tensor<6x2x8xf32>
}
