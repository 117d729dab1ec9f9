#map = affine_map<(d0, d1, d2) -> (d2, d0)>
#map1 = affine_map<(d0, d1, d2) -> (d1, d2)>
#map2 = affine_map<(d0, d1, d2) -> (d0, d1)>
#map3 = affine_map<(d0, d1, d2) -> (d0, d2)>
#map4 = affine_map<(d0, d1) -> (d1, d0)>
#map5 = affine_map<(d0, d1) -> (d1)>
#map6 = affine_map<(d0, d1) -> (d0, d1)>
module @named attributes {torch.debug_module_name = "Named"} {
  ml_program.global private mutable @global_seed(dense<0> : tensor<i64>) : tensor<i64>
  func.func @main(%arg0: tensor<4x4xf32>, %arg1: tensor<4x4xf32>, %arg2: tensor<4xf32>, %arg3: tensor<2x4x4xf32>, %arg4: tensor<4x4xi8>, %arg5: tensor<1x6x6x2xf32>, %arg6: tensor<2x2x2x3xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xi32>, tensor<4x4xf32>, tensor<2x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<2x4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<1x3x4x3xf32>, tensor<1x3x4x2x3xf32>, tensor<1x3x4x2xf32>) {
    %0 = tensor.empty() : tensor<4x4xf32>
    %1 = linalg.matmul ins(%arg0, %arg1 : tensor<4x4xf32>, tensor<4x4xf32>) outs(%arg0 : tensor<4x4xf32>) -> tensor<4x4xf32>
    %2 = linalg.matmul indexing_maps = [#map, #map1, #map2] ins(%arg0, %arg1 : tensor<4x4xf32>, tensor<4x4xf32>) outs(%arg1 : tensor<4x4xf32>) -> tensor<4x4xf32>
    %3 = linalg.contract indexing_maps = [#map1, #map3, #map2] ins(%arg0, %arg1 : tensor<4x4xf32>, tensor<4x4xf32>) outs(%arg1 : tensor<4x4xf32>) -> tensor<4x4xf32>
    %cst = arith.constant dense<1> : tensor<4x4xi32>
    %4 = linalg.matmul {cast = #linalg.type_fn<cast_unsigned>} ins(%arg4, %arg4 : tensor<4x4xi8>, tensor<4x4xi8>) outs(%cst : tensor<4x4xi32>) -> tensor<4x4xi32>
    %5 = linalg.batch_reduce_matmul ins(%arg3, %arg3 : tensor<2x4x4xf32>, tensor<2x4x4xf32>) outs(%arg0 : tensor<4x4xf32>) -> tensor<4x4xf32>
    %extracted_slice = tensor.extract_slice %arg0[1, 0] [2, 4] [2, 1] : tensor<4x4xf32> to tensor<2x4xf32>
    %6 = linalg.batch_matvec ins(%arg3, %extracted_slice : tensor<2x4x4xf32>, tensor<2x4xf32>) outs(%extracted_slice : tensor<2x4xf32>) -> tensor<2x4xf32>
    %mapped = linalg.map { arith.subf } ins(%arg0, %arg1 : tensor<4x4xf32>, tensor<4x4xf32>) outs(%0 : tensor<4x4xf32>)
    %7 = linalg.elementwise <mul> indexing_maps = [#map4, #map5, #map6] ins(%arg0, %arg2 : tensor<4x4xf32>, tensor<4xf32>) outs(%0 : tensor<4x4xf32>) -> tensor<4x4xf32>
    %reduced = linalg.reduce { arith.maximumf } ins(%arg3 : tensor<2x4x4xf32>) outs(%arg2 : tensor<4xf32>) dimensions = [0, 2] 
    %reduced_0 = linalg.reduce ins(%arg0 : tensor<4x4xf32>) outs(%arg2 : tensor<4xf32>) dimensions = [0] 
      (%in: f32, %init: f32) {
        %14 = math.fma %in, %in, %init : f32
        linalg.yield %14 : f32
      }
    %broadcasted = linalg.broadcast ins(%extracted_slice : tensor<2x4xf32>) outs(%arg3 : tensor<2x4x4xf32>) dimensions = [1] 
    %8 = linalg.softmax dimension(0) ins(%arg0 : tensor<4x4xf32>) outs(%0 : tensor<4x4xf32>) -> tensor<4x4xf32>
    %9 = linalg.copy ins(%arg4 : tensor<4x4xi8>) outs(%0 : tensor<4x4xf32>) -> tensor<4x4xf32>
    %cst_1 = arith.constant dense<5.000000e-01> : tensor<1x3x4x3xf32>
    %10 = linalg.conv_2d_nhwc_hwcf {dilations = dense<[1, 2]> : tensor<2xi64>, strides = dense<[2, 1]> : tensor<2xi64>} ins(%arg5, %arg6 : tensor<1x6x6x2xf32>, tensor<2x2x2x3xf32>) outs(%cst_1 : tensor<1x3x4x3xf32>) -> tensor<1x3x4x3xf32>
    %cst_2 = arith.constant dense<0.000000e+00> : tensor<1x3x4x2x3xf32>
    %11 = linalg.depthwise_conv_2d_nhwc_hwcm {dilations = dense<[1, 2]> : tensor<2xi64>, strides = dense<[2, 1]> : tensor<2xi64>} ins(%arg5, %arg6 : tensor<1x6x6x2xf32>, tensor<2x2x2x3xf32>) outs(%cst_2 : tensor<1x3x4x2x3xf32>) -> tensor<1x3x4x2x3xf32>
    %12 = tensor.empty() : tensor<2x3xf32>
    %cst_3 = arith.constant dense<-5.000000e-01> : tensor<1x3x4x2xf32>
    %13 = linalg.pooling_nhwc_min {dilations = dense<1> : tensor<2xi64>, strides = dense<[2, 1]> : tensor<2xi64>} ins(%arg5, %12 : tensor<1x6x6x2xf32>, tensor<2x3xf32>) outs(%cst_3 : tensor<1x3x4x2xf32>) -> tensor<1x3x4x2xf32>
    return %1, %2, %3, %4, %5, %6, %mapped, %7, %reduced, %reduced_0, %broadcasted, %8, %9, %10, %11, %13 : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xi32>, tensor<4x4xf32>, tensor<2x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<2x4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32>, tensor<1x3x4x3xf32>, tensor<1x3x4x2x3xf32>, tensor<1x3x4x2xf32>
  }
}

