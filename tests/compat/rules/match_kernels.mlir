// Programs for match_kernels.rules. An `ops:` comment lists the ops that its function has afterwards, constants aside.
!m = tensor<4x8xf32>
!w = tensor<8x8xf32>

// ops: matmul
func.func @gemm(%x: !m, %w: !w) -> !m {
  %y = opf.matmul %x, %w : (!m, !w) -> !m
  return %y : !m
}

// ops: matmul add mul
func.func @gemm_with_epilogue(%x: !m, %w: !w, %row: tensor<8xf32>, %column: tensor<4x1xf32>) -> !m {
  %a = opf.matmul %x, %w : (!m, !w) -> !m
  %b = opf.add %a, %row : (!m, tensor<8xf32>) -> !m
  %y = opf.mul %b, %column : (!m, tensor<4x1xf32>) -> !m
  return %y : !m
}

// ops: matmul matmul sub
func.func @gemm_pair(%x: !m, %w: !w, %u: !w) -> !m {
  %a = opf.matmul %x, %w : (!m, !w) -> !m
  %b = opf.matmul %x, %u : (!m, !w) -> !m
  %y = opf.sub %a, %b : (!m, !m) -> !m
  return %y : !m
}

// ops: kernel.gemm
func.func @gemm_heads(%x: !m, %w: tensor<8x16xf32>) -> tensor<4x2x8xf32> {
  %product = opf.matmul %x, %w : (!m, tensor<8x16xf32>) -> tensor<4x16xf32>
  %heads = opf.reshape %product : (tensor<4x16xf32>) -> tensor<4x2x8xf32>
  %low = opf.slice %heads {axis = 2, stop = 4} : (tensor<4x2x8xf32>) -> tensor<4x2x4xf32>
  %high = opf.slice %heads {axis = 2, start = 4} : (tensor<4x2x8xf32>) -> tensor<4x2x4xf32>
  %negated = opf.neg %high : (tensor<4x2x4xf32>) -> tensor<4x2x4xf32>
  %rotated = opf.concat %negated, %low {axis = 2} : (tensor<4x2x4xf32>, tensor<4x2x4xf32>) -> tensor<4x2x8xf32>
  %a = opf.transpose %rotated {perm = [1, 0, 2]} : (tensor<4x2x8xf32>) -> tensor<2x4x8xf32>
  %y = opf.transpose %a {perm = [1, 0, 2]} : (tensor<2x4x8xf32>) -> tensor<4x2x8xf32>
  return %y : tensor<4x2x8xf32>
}

// ops: kernel.gemm
func.func @gemm_open(%x: !m, %w: !w, %row: tensor<8xf32>) -> !m {
  %a = opf.matmul %x, %w : (!m, !w) -> !m
  %b = opf.add %a, %row : (!m, tensor<8xf32>) -> !m
  %c = opf.reshape %b : (!m) -> tensor<32xf32>
  %y = opf.reshape %c : (tensor<32xf32>) -> !m
  return %y : !m
}

// ops: sub
func.func @map(%x: !m, %row: tensor<8xf32>) -> !m {
  %y = opf.sub %x, %row : (!m, tensor<8xf32>) -> !m
  return %y : !m
}

// ops: softmax
func.func @reduce(%x: !m) -> !m {
  %y = opf.softmax %x {axis = 1} : (!m) -> !m
  return %y : !m
}

// ops: cumsum
func.func @scan(%x: !m) -> !m {
  %y = opf.cumsum %x {axis = 1, reverse} : (!m) -> !m
  return %y : !m
}
