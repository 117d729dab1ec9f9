#map = affine_map<(d0) -> (d0, d0 + 2)>
#map1 = affine_map<(d0) -> (d0)>
#map2 = affine_map<(d0) -> (d0 mod 4)>
#map3 = affine_map<(d0)[s0] -> (d0 floordiv 4 + s0)>
#map4 = affine_map<(d0, d1) -> (d0, d1)>
#map5 = affine_map<(d0, d1) -> (d1, d0)>
#map6 = affine_map<(d0, d1) -> (d0)>
#map7 = affine_map<()[s0] -> (s0 - 1, 3)>
module {
  func.func @main(%arg0: tensor<4x6xf32>, %arg1: tensor<?x6xf32>, %arg2: tensor<2xi32>) -> (tensor<4xf32>, tensor<24xf32>, tensor<6x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<5x8xf32>, tensor<4x6xf32>, tensor<2x3xf32>, tensor<?x3xf32>, tensor<4xf32>, tensor<2xf32>, tensor<?x?xf32>, tensor<?x6xf32>) {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %0 = tensor.empty() : tensor<4xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%0 : tensor<4xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<4xf32>
    %2 = tensor.empty() : tensor<24xf32>
    %3 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel"]} outs(%2 : tensor<24xf32>) {
    ^bb0(%out: f32):
      %12 = linalg.index 0 : index
      %13 = affine.apply #map2(%12)
      %14 = affine.apply #map3(%12)[%c0]
      %extracted_5 = tensor.extract %arg0[%13, %14] : tensor<4x6xf32>
      linalg.yield %extracted_5 : f32
    } -> tensor<24xf32>
    %4 = tensor.empty() : tensor<6x4xf32>
    %5 = linalg.generic {doc = "a transposed result", indexing_maps = [#map4, #map5], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%4 : tensor<6x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %12 = linalg.index 1 : index
      %13 = arith.index_cast %12 : index to i32
      %14 = arith.sitofp %13 : i32 to f32
      %15 = arith.mulf %in, %14 fastmath<contract> : f32
      linalg.yield %15 : f32
    } -> tensor<6x4xf32>
    %cst = arith.constant dense<[9.000000e+00, -9.000000e+00, 0.000000e+00, -9.000000e+00]> : tensor<4xf32>
    %cst_0 = arith.constant dense<-1> : tensor<4xi32>
    %6:3 = linalg.generic {indexing_maps = [#map4, #map6, #map6, #map6], iterator_types = ["parallel", "reduction"]} ins(%arg0 : tensor<4x6xf32>) outs(%cst, %cst, %cst_0 : tensor<4xf32>, tensor<4xf32>, tensor<4xi32>) {
    ^bb0(%in: f32, %out: f32, %out_5: f32, %out_6: i32):
      %cst_7 = arith.constant 1.000000e+00 : f32
      %12 = arith.addf %out, %in : f32
      %13 = arith.addf %cst_7, %12 : f32
      %14 = linalg.index 1 : index
      %15 = arith.index_cast %14 : index to i32
      %16 = arith.cmpf ole, %out_5, %in : f32
      %17 = arith.select %16, %out_6, %15 : i32
      %18 = arith.cmpf olt, %in, %out_5 : f32
      %19 = arith.select %18, %in, %out_5 : f32
      linalg.yield %13, %19, %17 : f32, f32, i32
    } -> (tensor<4xf32>, tensor<4xf32>, tensor<4xi32>)
    %cst_1 = arith.constant 5.000000e-01 : f32
    %padded = tensor.pad %arg0 nofold low[%c1, 2] high[0, 0] {
    ^bb0(%arg3: index, %arg4: index):
      tensor.yield %cst_1 : f32
    } : tensor<4x6xf32> to tensor<?x8xf32>
    %cast = tensor.cast %padded : tensor<?x8xf32> to tensor<5x8xf32>
    %extracted = tensor.extract %arg2[%c0] : tensor<2xi32>
    %c1_i32 = arith.constant 1 : i32
    %7 = arith.andi %extracted, %c1_i32 : i32
    %8 = arith.index_cast %7 : i32 to index
    %extracted_slice = tensor.extract_slice %arg0[%8, 1] [2, 3] [1, 2] : tensor<4x6xf32> to tensor<2x3xf32>
    %9 = arith.negf %extracted_slice : tensor<2x3xf32>
    %inserted_slice = tensor.insert_slice %9 into %arg0[2, 1] [2, 3] [1, 1] : tensor<2x3xf32> into tensor<4x6xf32>
    %dim = tensor.dim %arg1, %c0 : tensor<?x6xf32>
    %10 = affine.min #map7()[%dim]
    %extracted_slice_2 = tensor.extract_slice %arg1[1, 3] [%10, 3] [1, 1] : tensor<?x6xf32> to tensor<?x3xf32>
    %inserted = tensor.insert %cst_1 into %cst[%c1] : tensor<4xf32>
    %extracted_3 = tensor.extract %arg0[%c1, %c1] : tensor<4x6xf32>
    %from_elements = tensor.from_elements %extracted_3, %cst_1 : tensor<2xf32>
    %c6 = arith.constant 6 : index
    %from_elements_4 = tensor.from_elements %c6, %dim : tensor<2xindex>
    %reshape = tensor.reshape %arg1(%from_elements_4) : (tensor<?x6xf32>, tensor<2xindex>) -> tensor<?x?xf32>
    %11 = linalg.generic {indexing_maps = [#map4], iterator_types = ["parallel", "parallel"]} outs(%arg1 : tensor<?x6xf32>) {
    ^bb0(%out: f32):
      %12 = linalg.index 0 : index
      %13 = linalg.index 1 : index
      %14 = arith.subi %dim, %c1 : index
      %15 = arith.subi %14, %12 : index
      %extracted_5 = tensor.extract %arg1[%15, %13] : tensor<?x6xf32>
      linalg.yield %extracted_5 : f32
    } -> tensor<?x6xf32>
    return %1, %3, %5, %6#0, %6#1, %6#2, %cast, %inserted_slice, %extracted_slice, %extracted_slice_2, %inserted, %from_elements, %reshape, %11 : tensor<4xf32>, tensor<24xf32>, tensor<6x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<5x8xf32>, tensor<4x6xf32>, tensor<2x3xf32>, tensor<?x3xf32>, tensor<4xf32>, tensor<2xf32>, tensor<?x?xf32>, tensor<?x6xf32>
  }
}

