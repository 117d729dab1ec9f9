!m = tensor<4x4xf32>
!v = tensor<4xf32>
!b = tensor<2x4x4xf32>
#mk = affine_map<(m, n, k) -> (m, k)>
#km = affine_map<(m, n, k) -> (k, m)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
#id = affine_map<(i, j) -> (i, j)>
#flip = affine_map<(i, j) -> (j, i)>
#row = affine_map<(i, j) -> (j)>
module @named attributes {torch.debug_module_name = "Named"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @main(%x: !m, %y: !m, %v: !v, %b: !b, %i: tensor<4x4xi8>, %image: tensor<1x6x6x2xf32>, %filter: tensor<2x2x2x3xf32>)
      -> (!m, !m, !m, tensor<4x4xi32>, !m, tensor<2x4xf32>, !m, !m, !v, !v, !b, !m, !m, tensor<1x3x4x3xf32>, tensor<1x3x4x2x3xf32>, tensor<1x3x4x2xf32>) {
    %empty = tensor.empty() : !m
    %residual = linalg.matmul ins(%x, %y : !m, !m) outs(%x : !m) -> !m
    %turned = linalg.matmul indexing_maps = [#km, #nk, #mn] ins(%x, %y : !m, !m) outs(%y : !m) -> !m
    %contracted = linalg.contract indexing_maps = [#nk, #mk, #mn] ins(%x, %y : !m, !m) outs(%y : !m) -> !m
    %ones = arith.constant dense<1> : tensor<4x4xi32>
    %widened = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%i, %i : tensor<4x4xi8>, tensor<4x4xi8>) outs(%ones : tensor<4x4xi32>) -> tensor<4x4xi32>
    %summed = linalg.batch_reduce_matmul ins(%b, %b : !b, !b) outs(%x : !m) -> !m
    %rows = tensor.extract_slice %x[1, 0] [2, 4] [2, 1] : !m to tensor<2x4xf32>
    %vectors = linalg.batch_matvec ins(%b, %rows : !b, tensor<2x4xf32>) outs(%rows : tensor<2x4xf32>) -> tensor<2x4xf32>
    %mapped = linalg.map { arith.subf } ins(%x, %y : !m, !m) outs(%empty : !m)
    %scaled = linalg.elementwise <mul> indexing_maps = [#flip, #row, #id] ins(%x, %v : !m, !v) outs(%empty : !m) -> !m
    %most = linalg.reduce { arith.maximumf } ins(%b : !b) outs(%v : !v) dimensions = [0, 2]
    %squares = linalg.reduce ins(%x : !m) outs(%v : !v) dimensions = [0] (%in: f32, %total: f32) {
      %0 = math.fma %in, %in, %total : f32
      linalg.yield %0 : f32
    }
    %spread = linalg.broadcast ins(%rows : tensor<2x4xf32>) outs(%b : !b) dimensions = [1]
    %weights = linalg.softmax dimension(0) ins(%x : !m) outs(%empty : !m) -> !m
    %copied = linalg.copy ins(%i : tensor<4x4xi8>) outs(%empty : !m) -> !m
    %out = arith.constant dense<0.5> : tensor<1x3x4x3xf32>
    %convolved = linalg.conv_2d_nhwc_hwcf {strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}
      ins(%image, %filter : tensor<1x6x6x2xf32>, tensor<2x2x2x3xf32>) outs(%out : tensor<1x3x4x3xf32>) -> tensor<1x3x4x3xf32>
    %each = arith.constant dense<0.0> : tensor<1x3x4x2x3xf32>
    %depthwise = linalg.depthwise_conv_2d_nhwc_hwcm {strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}
      ins(%image, %filter : tensor<1x6x6x2xf32>, tensor<2x2x2x3xf32>) outs(%each : tensor<1x3x4x2x3xf32>) -> tensor<1x3x4x2x3xf32>
    %window = tensor.empty() : tensor<2x3xf32>
    %start = arith.constant dense<-0.5> : tensor<1x3x4x2xf32>
    %pooled = linalg.pooling_nhwc_min {strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<1> : tensor<2xi64>}
      ins(%image, %window : tensor<1x6x6x2xf32>, tensor<2x3xf32>) outs(%start : tensor<1x3x4x2xf32>) -> tensor<1x3x4x2xf32>
    return %residual, %turned, %contracted, %widened, %summed, %vectors, %mapped, %scaled, %most, %squares, %spread, %weights, %copied, %convolved, %depthwise, %pooled
      : !m, !m, !m, tensor<4x4xi32>, !m, tensor<2x4xf32>, !m, !m, !v, !v, !b, !m, !m, tensor<1x3x4x3xf32>, tensor<1x3x4x2x3xf32>, tensor<1x3x4x2xf32>
  }
}
