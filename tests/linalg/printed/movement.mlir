#map = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
#map1 = affine_map<(d0) -> (d0)>
#map2 = affine_map<(d0, d1) -> (d0, 0)>
#map3 = affine_map<(d0, d1) -> (d1)>
#map4 = affine_map<(d0, d1) -> (d0, d1)>
module {
  func.func @main(%arg0: tensor<?x4x6xf32>, %arg1: tensor<3xi64>) -> (tensor<4x?xf32>, tensor<?x2x6xf32>, tensor<?x5x9xf32>, tensor<?x4x6xf32>, tensor<?x4x6xf32>, tensor<?x3xf32>) {
    %c0_i64 = arith.constant 0 : i64
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c4_i64 = arith.constant 4 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %c6_i64 = arith.constant 6 : i64
    %cst_0 = arith.constant 1.500000e+00 : f32
    %c1_i64 = arith.constant 1 : i64
    %padded = tensor.pad %arg0 low[1, 0, 1] high[0, 1, 2] {
    ^bb0(%arg2: index, %arg3: index, %arg4: index):
      tensor.yield %cst_0 : f32
    } : tensor<?x4x6xf32> to tensor<?x5x9xf32>
    %dim = tensor.dim %arg0, %c0 : tensor<?x4x6xf32>
    %0 = tensor.empty(%dim) : tensor<4x?x6xf32>
    %transposed = linalg.transpose ins(%arg0 : tensor<?x4x6xf32>) outs(%0 : tensor<4x?x6xf32>) permutation = [1, 0, 2] 
    %collapsed = tensor.collapse_shape %transposed [[0], [1, 2]] : tensor<4x?x6xf32> into tensor<4x?xf32>
    %1 = arith.index_cast %dim : index to i64
    %2 = arith.minsi %1, %c1_i64 : i64
    %3 = arith.index_cast %2 : i64 to index
    %4 = arith.subi %dim, %3 : index
    %5 = arith.maxsi %4, %c0 : index
    %extracted_slice = tensor.extract_slice %arg0[%3, 0, 0] [%5, 4, 6] [1, 1, 1] : tensor<?x4x6xf32> to tensor<?x4x6xf32>
    %extracted_slice_1 = tensor.extract_slice %extracted_slice[0, 0, 0] [%5, 2, 6] [1, 2, 1] : tensor<?x4x6xf32> to tensor<?x2x6xf32>
    %6 = arith.subi %dim, %c1 : index
    %7 = tensor.empty(%dim) : tensor<?x4x6xf32>
    %8 = linalg.fill ins(%cst : f32) outs(%7 : tensor<?x4x6xf32>) -> tensor<?x4x6xf32>
    %9 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0 : tensor<?x4x6xf32>) outs(%8 : tensor<?x4x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %14 = linalg.index 0 : index
      %15 = linalg.index 1 : index
      %16 = linalg.index 2 : index
      %17 = arith.subi %6, %14 : index
      %extracted = tensor.extract %arg0[%17, %15, %16] : tensor<?x4x6xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x4x6xf32>
    %concat = tensor.concat dim(0) %arg0, %arg0 : (tensor<?x4x6xf32>, tensor<?x4x6xf32>) -> tensor<?x4x6xf32>
    %10 = tensor.empty(%dim) : tensor<?xi64>
    %11 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%10 : tensor<?xi64>) {
    ^bb0(%out: i64):
      %14 = linalg.index 0 : index
      %15 = arith.index_cast %14 : index to i64
      linalg.yield %15 : i64
    } -> tensor<?xi64>
    %expanded = tensor.expand_shape %11 [[0, 1]] output_shape [%dim, 1] : tensor<?xi64> into tensor<?x1xi64>
    %dim_2 = tensor.dim %expanded, %c0 : tensor<?x1xi64>
    %12 = tensor.empty(%dim_2) : tensor<?x3xf32>
    %13 = linalg.generic {indexing_maps = [#map2, #map3, #map3, #map4], iterator_types = ["parallel", "parallel"]} ins(%expanded, %arg1, %arg1 : tensor<?x1xi64>, tensor<3xi64>, tensor<3xi64>) outs(%12 : tensor<?x3xf32>) {
    ^bb0(%in: i64, %in_3: i64, %in_4: i64, %out: f32):
      %14 = arith.cmpi slt, %in, %c0_i64 : i64
      %15 = arith.addi %in, %1 : i64
      %16 = arith.select %14, %15, %in : i64
      %17 = arith.index_cast %16 : i64 to index
      %18 = arith.cmpi slt, %in_3, %c0_i64 : i64
      %19 = arith.addi %in_3, %c4_i64 : i64
      %20 = arith.select %18, %19, %in_3 : i64
      %21 = arith.index_cast %20 : i64 to index
      %22 = arith.cmpi slt, %in_4, %c0_i64 : i64
      %23 = arith.addi %in_4, %c6_i64 : i64
      %24 = arith.select %22, %23, %in_4 : i64
      %25 = arith.index_cast %24 : i64 to index
      %extracted = tensor.extract %arg0[%17, %21, %25] : tensor<?x4x6xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x3xf32>
    return %collapsed, %extracted_slice_1, %padded, %9, %concat, %13 : tensor<4x?xf32>, tensor<?x2x6xf32>, tensor<?x5x9xf32>, tensor<?x4x6xf32>, tensor<?x4x6xf32>, tensor<?x3xf32>
  }
}

