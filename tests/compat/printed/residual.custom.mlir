builtin.module {
  func.func @main(%x: tensor<?x8xf32> loc(unknown), %w: tensor<8x8xf32> loc(unknown), %bias: tensor<8xf32> loc(unknown)) -> tensor<?x8xf32> {
    %product = opf.matmul %x, %w : (tensor<?x8xf32>, tensor<8x8xf32>) -> tensor<?x8xf32> loc("residual.mlir":5:3)
    %biased = opf.add %product, %bias : (tensor<?x8xf32>, tensor<8xf32>) -> tensor<?x8xf32> loc("residual.mlir":6:3)
    %active = opf.relu %biased : (tensor<?x8xf32>) -> tensor<?x8xf32> loc("residual.mlir":7:3)
    %out = opf.add %active, %x : (tensor<?x8xf32>, tensor<?x8xf32>) -> tensor<?x8xf32> loc("residual.mlir":8:3)
    func.return %out : tensor<?x8xf32> loc("residual.mlir":9:3)
  } loc("residual.mlir":4:1)
} loc(unknown)
