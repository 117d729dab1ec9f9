#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> (d1)>
#map2 = affine_map<(d0, d1) -> (d0, 0)>
#map3 = affine_map<(d0, d1) -> (d0)>
#map4 = affine_map<(d0, d1) -> (0, d1)>
module {
  func.func @main(%arg0: tensor<?x?xf32>) -> (tensor<?xf32>, tensor<?x1xf32>, tensor<?xi64>, tensor<?xf32>, tensor<?xi1>, tensor<?x?xf32>, tensor<?x?xf32>) {
    %cst = arith.constant 0.000000e+00 : f32
    %c1 = arith.constant 1 : index
    %c0 = arith.constant 0 : index
    %c0_i64 = arith.constant 0 : i64
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant 1.000000e+00 : f32
    %false = arith.constant false
    %dim = tensor.dim %arg0, %c1 : tensor<?x?xf32>
    %0 = tensor.empty(%dim) : tensor<?xf32>
    %1 = linalg.fill ins(%cst : f32) outs(%0 : tensor<?xf32>) -> tensor<?xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["reduction", "parallel"]} ins(%arg0 : tensor<?x?xf32>) outs(%1 : tensor<?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %34 = arith.addf %in, %out : f32
      linalg.yield %34 : f32
    } -> tensor<?xf32>
    %dim_2 = tensor.dim %arg0, %c0 : tensor<?x?xf32>
    %3 = tensor.empty(%dim_2) : tensor<?x1xf32>
    %4 = linalg.fill ins(%cst : f32) outs(%3 : tensor<?x1xf32>) -> tensor<?x1xf32>
    %5 = linalg.generic {indexing_maps = [#map, #map2], iterator_types = ["parallel", "reduction"]} ins(%arg0 : tensor<?x?xf32>) outs(%4 : tensor<?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %34 = arith.addf %in, %out : f32
      linalg.yield %34 : f32
    } -> tensor<?x1xf32>
    %6 = arith.index_cast %dim : index to i64
    %7 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%5 : tensor<?x1xf32>) outs(%3 : tensor<?x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %34 = arith.sitofp %6 : i64 to f32
      %35 = arith.divf %in, %34 : f32
      linalg.yield %35 : f32
    } -> tensor<?x1xf32>
    %8 = tensor.empty(%dim_2) : tensor<?xi64>
    %9 = linalg.fill ins(%c0_i64 : i64) outs(%8 : tensor<?xi64>) -> tensor<?xi64>
    %10 = tensor.empty(%dim_2) : tensor<?xf32>
    %11 = linalg.fill ins(%cst_0 : f32) outs(%10 : tensor<?xf32>) -> tensor<?xf32>
    %12:2 = linalg.generic {indexing_maps = [#map, #map3, #map3], iterator_types = ["parallel", "reduction"]} ins(%arg0 : tensor<?x?xf32>) outs(%11, %9 : tensor<?xf32>, tensor<?xi64>) {
    ^bb0(%in: f32, %out: f32, %out_3: i64):
      %34 = linalg.index 1 : index
      %35 = arith.index_cast %34 : index to i64
      %36 = arith.maximumf %in, %out : f32
      %37 = arith.cmpf ogt, %in, %out : f32
      %38 = arith.select %37, %35, %out_3 : i64
      linalg.yield %36, %38 : f32, i64
    } -> (tensor<?xf32>, tensor<?xi64>)
    %13 = linalg.fill ins(%cst_1 : f32) outs(%10 : tensor<?xf32>) -> tensor<?xf32>
    %14 = linalg.generic {indexing_maps = [#map, #map3], iterator_types = ["parallel", "reduction"]} ins(%arg0 : tensor<?x?xf32>) outs(%13 : tensor<?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %34 = arith.mulf %in, %out : f32
      linalg.yield %34 : f32
    } -> tensor<?xf32>
    %15 = tensor.empty(%dim_2, %dim) : tensor<?x?xi1>
    %16 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<?x?xf32>) outs(%15 : tensor<?x?xi1>) {
    ^bb0(%in: f32, %out: i1):
      %34 = arith.cmpf ogt, %in, %cst : f32
      linalg.yield %34 : i1
    } -> tensor<?x?xi1>
    %17 = tensor.empty(%dim_2) : tensor<?xi1>
    %18 = linalg.fill ins(%false : i1) outs(%17 : tensor<?xi1>) -> tensor<?xi1>
    %19 = linalg.generic {indexing_maps = [#map, #map3], iterator_types = ["parallel", "reduction"]} ins(%16 : tensor<?x?xi1>) outs(%18 : tensor<?xi1>) {
    ^bb0(%in: i1, %out: i1):
      %34 = arith.ori %in, %out : i1
      linalg.yield %34 : i1
    } -> tensor<?xi1>
    %20 = tensor.empty(%dim_2, %dim) : tensor<?x?xf32>
    %21 = linalg.fill ins(%cst : f32) outs(%20 : tensor<?x?xf32>) -> tensor<?x?xf32>
    %22 = linalg.fill ins(%cst : f32) outs(%10 : tensor<?xf32>) -> tensor<?xf32>
    %23:2 = tm_tensor.scan dimension(1) inclusive(true) ins(%arg0 : tensor<?x?xf32>) outs(%21, %22 : tensor<?x?xf32>, tensor<?xf32>) {
    ^bb0(%arg1: f32, %arg2: f32):
      %34 = arith.addf %arg1, %arg2 : f32
      tm_tensor.yield %34 : f32
    } -> tensor<?x?xf32>, tensor<?xf32>
    %24 = tensor.empty(%dim) : tensor<?xi64>
    %25 = linalg.fill ins(%c0_i64 : i64) outs(%24 : tensor<?xi64>) -> tensor<?xi64>
    %26 = linalg.fill ins(%cst_0 : f32) outs(%0 : tensor<?xf32>) -> tensor<?xf32>
    %27:2 = linalg.generic {indexing_maps = [#map, #map1, #map1], iterator_types = ["reduction", "parallel"]} ins(%arg0 : tensor<?x?xf32>) outs(%26, %25 : tensor<?xf32>, tensor<?xi64>) {
    ^bb0(%in: f32, %out: f32, %out_3: i64):
      %34 = linalg.index 0 : index
      %35 = arith.index_cast %34 : index to i64
      %36 = arith.maximumf %in, %out : f32
      %37 = arith.cmpf ogt, %in, %out : f32
      %38 = arith.select %37, %35, %out_3 : i64
      linalg.yield %36, %38 : f32, i64
    } -> (tensor<?xf32>, tensor<?xi64>)
    %expanded = tensor.expand_shape %27#0 [[0, 1]] output_shape [1, %dim] : tensor<?xf32> into tensor<1x?xf32>
    %28 = linalg.generic {indexing_maps = [#map, #map4, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0, %expanded : tensor<?x?xf32>, tensor<1x?xf32>) outs(%20 : tensor<?x?xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %34 = arith.subf %in, %in_3 : f32
      linalg.yield %34 : f32
    } -> tensor<?x?xf32>
    %29 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%28 : tensor<?x?xf32>) outs(%20 : tensor<?x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %34 = math.exp %in : f32
      linalg.yield %34 : f32
    } -> tensor<?x?xf32>
    %30 = tensor.empty(%dim) : tensor<1x?xf32>
    %31 = linalg.fill ins(%cst : f32) outs(%30 : tensor<1x?xf32>) -> tensor<1x?xf32>
    %32 = linalg.generic {indexing_maps = [#map, #map4], iterator_types = ["reduction", "parallel"]} ins(%29 : tensor<?x?xf32>) outs(%31 : tensor<1x?xf32>) {
    ^bb0(%in: f32, %out: f32):
      %34 = arith.addf %in, %out : f32
      linalg.yield %34 : f32
    } -> tensor<1x?xf32>
    %33 = linalg.generic {indexing_maps = [#map, #map4, #map], iterator_types = ["parallel", "parallel"]} ins(%29, %32 : tensor<?x?xf32>, tensor<1x?xf32>) outs(%20 : tensor<?x?xf32>) {
    ^bb0(%in: f32, %in_3: f32, %out: f32):
      %34 = arith.divf %in, %in_3 : f32
      linalg.yield %34 : f32
    } -> tensor<?x?xf32>
    return %2, %7, %12#1, %14, %19, %23#0, %33 : tensor<?xf32>, tensor<?x1xf32>, tensor<?xi64>, tensor<?xf32>, tensor<?xi1>, tensor<?x?xf32>, tensor<?x?xf32>
  }
}

