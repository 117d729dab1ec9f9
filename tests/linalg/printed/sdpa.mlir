#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> ()>
#map2 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map3 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
module {
  func.func @main(%arg0: tensor<2x3x5x16xf32>, %arg1: tensor<2x3x5x16xf32>, %arg2: tensor<2x3x5x16xf32>) -> tensor<2x3x5x16xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %c0_i64 = arith.constant 0 : i64
    %cst_0 = arith.constant 0xFF800000 : f32
    %false = arith.constant false
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<2x3x5x5xf32>
    %cst_2 = arith.constant 0xFFF0000000000000 : f64
    %cst_3 = arith.constant 5.000000e-01 : f32
    %0 = tensor.empty() : tensor<2x3x5x16xf32>
    %1 = linalg.elementwise <mul> indexing_maps = [#map, #map1, #map] ins(%arg0, %cst_3 : tensor<2x3x5x16xf32>, f32) outs(%0 : tensor<2x3x5x16xf32>) -> tensor<2x3x5x16xf32>
    %2 = tensor.empty() : tensor<2x3x16x5xf32>
    %transposed = linalg.transpose ins(%arg1 : tensor<2x3x5x16xf32>) outs(%2 : tensor<2x3x16x5xf32>) permutation = [0, 1, 3, 2] 
    %3 = linalg.elementwise <mul> indexing_maps = [#map, #map1, #map] ins(%transposed, %cst_3 : tensor<2x3x16x5xf32>, f32) outs(%2 : tensor<2x3x16x5xf32>) -> tensor<2x3x16x5xf32>
    %collapsed = tensor.collapse_shape %1 [[0, 1], [2], [3]] : tensor<2x3x5x16xf32> into tensor<6x5x16xf32>
    %collapsed_4 = tensor.collapse_shape %3 [[0, 1], [2], [3]] : tensor<2x3x16x5xf32> into tensor<6x16x5xf32>
    %4 = tensor.empty() : tensor<6x5x5xf32>
    %5 = linalg.fill ins(%cst : f32) outs(%4 : tensor<6x5x5xf32>) -> tensor<6x5x5xf32>
    %6 = linalg.batch_matmul ins(%collapsed, %collapsed_4 : tensor<6x5x16xf32>, tensor<6x16x5xf32>) outs(%5 : tensor<6x5x5xf32>) -> tensor<6x5x5xf32>
    %expanded = tensor.expand_shape %6 [[0, 1], [2], [3]] output_shape [2, 3, 5, 5] : tensor<6x5x5xf32> into tensor<2x3x5x5xf32>
    %7 = tensor.empty() : tensor<2x3x5xi64>
    %8 = linalg.fill ins(%c0_i64 : i64) outs(%7 : tensor<2x3x5xi64>) -> tensor<2x3x5xi64>
    %9 = tensor.empty() : tensor<2x3x5xf32>
    %10 = linalg.fill ins(%cst_0 : f32) outs(%9 : tensor<2x3x5xf32>) -> tensor<2x3x5xf32>
    %11:2 = linalg.generic {indexing_maps = [#map, #map2, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%expanded : tensor<2x3x5x5xf32>) outs(%10, %8 : tensor<2x3x5xf32>, tensor<2x3x5xi64>) {
    ^bb0(%in: f32, %out: f32, %out_9: i64):
      %30 = linalg.index 3 : index
      %31 = arith.index_cast %30 : index to i64
      %32 = arith.maximumf %in, %out : f32
      %33 = arith.cmpf ogt, %in, %out : f32
      %34 = arith.select %33, %31, %out_9 : i64
      linalg.yield %32, %34 : f32, i64
    } -> (tensor<2x3x5xf32>, tensor<2x3x5xi64>)
    %expanded_5 = tensor.expand_shape %11#0 [[0], [1], [2, 3]] output_shape [2, 3, 5, 1] : tensor<2x3x5xf32> into tensor<2x3x5x1xf32>
    %12 = tensor.empty() : tensor<2x3x5x5xf32>
    %13 = linalg.elementwise <sub> indexing_maps = [#map, #map3, #map] ins(%expanded, %expanded_5 : tensor<2x3x5x5xf32>, tensor<2x3x5x1xf32>) outs(%12 : tensor<2x3x5x5xf32>) -> tensor<2x3x5x5xf32>
    %14 = linalg.elementwise <exp> ins(%13 : tensor<2x3x5x5xf32>) outs(%12 : tensor<2x3x5x5xf32>) -> tensor<2x3x5x5xf32>
    %15 = tensor.empty() : tensor<2x3x5x1xf32>
    %16 = linalg.fill ins(%cst : f32) outs(%15 : tensor<2x3x5x1xf32>) -> tensor<2x3x5x1xf32>
    %17 = linalg.generic {indexing_maps = [#map, #map3], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%14 : tensor<2x3x5x5xf32>) outs(%16 : tensor<2x3x5x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %30 = arith.addf %in, %out : f32
      linalg.yield %30 : f32
    } -> tensor<2x3x5x1xf32>
    %18 = linalg.elementwise <div> indexing_maps = [#map, #map3, #map] ins(%14, %17 : tensor<2x3x5x5xf32>, tensor<2x3x5x1xf32>) outs(%12 : tensor<2x3x5x5xf32>) -> tensor<2x3x5x5xf32>
    %19 = tensor.empty() : tensor<2x3x5x5xi1>
    %20 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded : tensor<2x3x5x5xf32>) outs(%19 : tensor<2x3x5x5xi1>) {
    ^bb0(%in: f32, %out: i1):
      %30 = arith.extf %in : f32 to f64
      %31 = arith.cmpf oeq, %30, %cst_2 : f64
      linalg.yield %31 : i1
    } -> tensor<2x3x5x5xi1>
    %21 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%20 : tensor<2x3x5x5xi1>) outs(%19 : tensor<2x3x5x5xi1>) {
    ^bb0(%in: i1, %out: i1):
      %30 = arith.cmpi eq, %in, %false : i1
      linalg.yield %30 : i1
    } -> tensor<2x3x5x5xi1>
    %22 = tensor.empty() : tensor<2x3x5x1xi1>
    %23 = linalg.fill ins(%false : i1) outs(%22 : tensor<2x3x5x1xi1>) -> tensor<2x3x5x1xi1>
    %24 = linalg.generic {indexing_maps = [#map, #map3], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%21 : tensor<2x3x5x5xi1>) outs(%23 : tensor<2x3x5x1xi1>) {
    ^bb0(%in: i1, %out: i1):
      %30 = arith.ori %in, %out : i1
      linalg.yield %30 : i1
    } -> tensor<2x3x5x1xi1>
    %25 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%24 : tensor<2x3x5x1xi1>) outs(%22 : tensor<2x3x5x1xi1>) {
    ^bb0(%in: i1, %out: i1):
      %30 = arith.cmpi eq, %in, %false : i1
      linalg.yield %30 : i1
    } -> tensor<2x3x5x1xi1>
    %26 = linalg.elementwise <select> indexing_maps = [#map3, #map, #map, #map] ins(%25, %cst_1, %18 : tensor<2x3x5x1xi1>, tensor<2x3x5x5xf32>, tensor<2x3x5x5xf32>) outs(%12 : tensor<2x3x5x5xf32>) -> tensor<2x3x5x5xf32>
    %collapsed_6 = tensor.collapse_shape %26 [[0, 1], [2], [3]] : tensor<2x3x5x5xf32> into tensor<6x5x5xf32>
    %collapsed_7 = tensor.collapse_shape %arg2 [[0, 1], [2], [3]] : tensor<2x3x5x16xf32> into tensor<6x5x16xf32>
    %27 = tensor.empty() : tensor<6x5x16xf32>
    %28 = linalg.fill ins(%cst : f32) outs(%27 : tensor<6x5x16xf32>) -> tensor<6x5x16xf32>
    %29 = linalg.batch_matmul ins(%collapsed_6, %collapsed_7 : tensor<6x5x5xf32>, tensor<6x5x16xf32>) outs(%28 : tensor<6x5x16xf32>) -> tensor<6x5x16xf32>
    %expanded_8 = tensor.expand_shape %29 [[0, 1], [2], [3]] output_shape [2, 3, 5, 16] : tensor<6x5x16xf32> into tensor<2x3x5x16xf32>
    return %expanded_8 : tensor<2x3x5x16xf32>
  }
}

