#map = affine_map<() -> ()>
#map1 = affine_map<(d0, d1) -> (d0, d1)>
#map2 = affine_map<(d0, d1) -> (d0)>
#map3 = affine_map<(d0, d1) -> (d1, d0)>
#map4 = affine_map<(d0) -> (d0)>
#map5 = affine_map<(d0, d1, d2) -> (d0, d1)>
#map6 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
module @jit_in_jax {
  func.func public @main(%arg0: tensor<4x5xf32>, %arg1: tensor<3xi32>) -> (tensor<4xi32>, tensor<5x5xf32>, tensor<3x5xf32>, tensor<4x5xf32>, tensor<4x5xf32>) {
    %cst = arith.constant 5.000000e-01 : f32
    %cst_0 = arith.constant 1.000000e+00 : f32
    %cst_1 = arith.constant 0.797884583 : f32
    %cst_2 = arith.constant 4.471500e-02 : f32
    %cst_3 = arith.constant 0.000000e+00 : f32
    %cst_4 = arith.constant 0xFF800000 : f32
    %c2 = arith.constant 2 : index
    %c0 = arith.constant 0 : index
    %c4_i32 = arith.constant 4 : i32
    %c0_i32 = arith.constant 0 : i32
    %extracted_slice = tensor.extract_slice %arg1[0] [1] [1] : tensor<3xi32> to tensor<1xi32>
    %collapsed = tensor.collapse_shape %extracted_slice [] : tensor<1xi32> into tensor<i32>
    %0 = tensor.empty() : tensor<i1>
    %1 = linalg.generic {indexing_maps = [#map, #map], iterator_types = []} ins(%collapsed : tensor<i32>) outs(%0 : tensor<i1>) {
    ^bb0(%in: i32, %out: i1):
      %62 = arith.cmpi slt, %in, %c0_i32 : i32
      linalg.yield %62 : i1
    } -> tensor<i1>
    %2 = tensor.empty() : tensor<i32>
    %3 = linalg.generic {indexing_maps = [#map, #map], iterator_types = []} ins(%collapsed : tensor<i32>) outs(%2 : tensor<i32>) {
    ^bb0(%in: i32, %out: i32):
      %62 = arith.addi %in, %c4_i32 : i32
      linalg.yield %62 : i32
    } -> tensor<i32>
    %4 = tensor.empty() : tensor<i32>
    %5 = linalg.generic {indexing_maps = [#map, #map, #map, #map], iterator_types = []} ins(%1, %3, %collapsed : tensor<i1>, tensor<i32>, tensor<i32>) outs(%4 : tensor<i32>) {
    ^bb0(%in: i1, %in_10: i32, %in_11: i32, %out: i32):
      %62 = arith.select %in, %in_10, %in_11 : i32
      linalg.yield %62 : i32
    } -> tensor<i32>
    %extracted = tensor.extract %5[] : tensor<i32>
    %6 = arith.index_cast %extracted : i32 to index
    %7 = arith.maxsi %6, %c0 : index
    %8 = arith.minsi %7, %c2 : index
    %extracted_slice_5 = tensor.extract_slice %arg0[%8, 1] [2, 2] [1, 1] : tensor<4x5xf32> to tensor<2x2xf32>
    %9 = tensor.empty() : tensor<4x5xi32>
    %10 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel"]} outs(%9 : tensor<4x5xi32>) {
    ^bb0(%out: i32):
      %62 = linalg.index 1 : index
      %63 = arith.index_cast %62 : index to i32
      linalg.yield %63 : i32
    } -> tensor<4x5xi32>
    %11 = tensor.empty() : tensor<4xf32>
    %12 = linalg.fill ins(%cst_4 : f32) outs(%11 : tensor<4xf32>) -> tensor<4xf32>
    %13 = tensor.empty() : tensor<4xi32>
    %14 = linalg.fill ins(%c0_i32 : i32) outs(%13 : tensor<4xi32>) -> tensor<4xi32>
    %15:2 = linalg.generic {indexing_maps = [#map1, #map1, #map2, #map2], iterator_types = ["parallel", "reduction"]} ins(%arg0, %10 : tensor<4x5xf32>, tensor<4x5xi32>) outs(%12, %14 : tensor<4xf32>, tensor<4xi32>) {
    ^bb0(%in: f32, %in_10: i32, %out: f32, %out_11: i32):
      %62 = arith.cmpf ogt, %out, %in : f32
      %63 = arith.cmpf une, %out, %out : f32
      %64 = arith.ori %62, %63 : i1
      %65 = arith.cmpf oeq, %out, %in : f32
      %66 = arith.cmpi slt, %out_11, %in_10 : i32
      %67 = arith.andi %65, %66 : i1
      %68 = arith.ori %64, %67 : i1
      %69 = arith.select %64, %out, %in : f32
      %70 = arith.select %68, %out_11, %in_10 : i32
      linalg.yield %69, %70 : f32, i32
    } -> (tensor<4xf32>, tensor<4xi32>)
    %16 = tensor.empty() : tensor<5x4xf32>
    %17 = linalg.generic {indexing_maps = [#map3, #map1], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<4x5xf32>) outs(%16 : tensor<5x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<5x4xf32>
    %18 = tensor.empty() : tensor<5x5xf32>
    %19 = linalg.fill ins(%cst_3 : f32) outs(%18 : tensor<5x5xf32>) -> tensor<5x5xf32>
    %20 = linalg.matmul ins(%17, %arg0 : tensor<5x4xf32>, tensor<4x5xf32>) outs(%19 : tensor<5x5xf32>) -> tensor<5x5xf32>
    %21 = tensor.empty() : tensor<5x5xf32>
    %22 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%20 : tensor<5x5xf32>) outs(%21 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %62 = arith.mulf %in, %in : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %23 = tensor.empty() : tensor<5x5xf32>
    %24 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%22, %20 : tensor<5x5xf32>, tensor<5x5xf32>) outs(%23 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %in_10: f32, %out: f32):
      %62 = arith.mulf %in, %in_10 : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %25 = tensor.empty() : tensor<5x5xf32>
    %26 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%24 : tensor<5x5xf32>) outs(%25 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %62 = arith.mulf %in, %cst_2 : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %27 = tensor.empty() : tensor<5x5xf32>
    %28 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%20, %26 : tensor<5x5xf32>, tensor<5x5xf32>) outs(%27 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %in_10: f32, %out: f32):
      %62 = arith.addf %in, %in_10 : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %29 = tensor.empty() : tensor<5x5xf32>
    %30 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%28 : tensor<5x5xf32>) outs(%29 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %62 = arith.mulf %in, %cst_1 : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %31 = tensor.empty() : tensor<5x5xf32>
    %32 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%30 : tensor<5x5xf32>) outs(%31 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %62 = math.tanh %in : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %33 = tensor.empty() : tensor<5x5xf32>
    %34 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%32 : tensor<5x5xf32>) outs(%33 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %62 = arith.addf %in, %cst_0 : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %35 = tensor.empty() : tensor<5x5xf32>
    %36 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%34 : tensor<5x5xf32>) outs(%35 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %out: f32):
      %62 = arith.mulf %in, %cst : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %37 = tensor.empty() : tensor<5x5xf32>
    %38 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%20, %36 : tensor<5x5xf32>, tensor<5x5xf32>) outs(%37 : tensor<5x5xf32>) {
    ^bb0(%in: f32, %in_10: f32, %out: f32):
      %62 = arith.mulf %in, %in_10 : f32
      linalg.yield %62 : f32
    } -> tensor<5x5xf32>
    %39 = tensor.empty() : tensor<3xi1>
    %40 = linalg.generic {indexing_maps = [#map4, #map4], iterator_types = ["parallel"]} ins(%arg1 : tensor<3xi32>) outs(%39 : tensor<3xi1>) {
    ^bb0(%in: i32, %out: i1):
      %62 = arith.cmpi slt, %in, %c0_i32 : i32
      linalg.yield %62 : i1
    } -> tensor<3xi1>
    %41 = tensor.empty() : tensor<3xi32>
    %42 = linalg.generic {indexing_maps = [#map4, #map4], iterator_types = ["parallel"]} ins(%arg1 : tensor<3xi32>) outs(%41 : tensor<3xi32>) {
    ^bb0(%in: i32, %out: i32):
      %62 = arith.addi %in, %c4_i32 : i32
      linalg.yield %62 : i32
    } -> tensor<3xi32>
    %43 = tensor.empty() : tensor<3xi32>
    %44 = linalg.generic {indexing_maps = [#map4, #map4, #map4, #map4], iterator_types = ["parallel"]} ins(%40, %42, %arg1 : tensor<3xi1>, tensor<3xi32>, tensor<3xi32>) outs(%43 : tensor<3xi32>) {
    ^bb0(%in: i1, %in_10: i32, %in_11: i32, %out: i32):
      %62 = arith.select %in, %in_10, %in_11 : i32
      linalg.yield %62 : i32
    } -> tensor<3xi32>
    %expanded = tensor.expand_shape %44 [[0, 1]] output_shape [3, 1] : tensor<3xi32> into tensor<3x1xi32>
    %45 = tensor.empty() : tensor<3x1x5xf32>
    %46 = linalg.generic {indexing_maps = [#map5, #map6], iterator_types = ["parallel", "parallel", "parallel"]} ins(%expanded : tensor<3x1xi32>) outs(%45 : tensor<3x1x5xf32>) {
    ^bb0(%in: i32, %out: f32):
      %62 = arith.index_cast %in : i32 to index
      %63 = linalg.index 2 : index
      %extracted_10 = tensor.extract %arg0[%62, %63] : tensor<4x5xf32>
      linalg.yield %extracted_10 : f32
    } -> tensor<3x1x5xf32>
    %collapsed_6 = tensor.collapse_shape %46 [[0], [1, 2]] : tensor<3x1x5xf32> into tensor<3x5xf32>
    %extracted_slice_7 = tensor.extract_slice %arg1[1] [1] [1] : tensor<3xi32> to tensor<1xi32>
    %collapsed_8 = tensor.collapse_shape %extracted_slice_7 [] : tensor<1xi32> into tensor<i32>
    %47 = tensor.empty() : tensor<i1>
    %48 = linalg.generic {indexing_maps = [#map, #map], iterator_types = []} ins(%collapsed_8 : tensor<i32>) outs(%47 : tensor<i1>) {
    ^bb0(%in: i32, %out: i1):
      %62 = arith.cmpi slt, %in, %c0_i32 : i32
      linalg.yield %62 : i1
    } -> tensor<i1>
    %49 = tensor.empty() : tensor<i32>
    %50 = linalg.generic {indexing_maps = [#map, #map], iterator_types = []} ins(%collapsed_8 : tensor<i32>) outs(%49 : tensor<i32>) {
    ^bb0(%in: i32, %out: i32):
      %62 = arith.addi %in, %c4_i32 : i32
      linalg.yield %62 : i32
    } -> tensor<i32>
    %51 = tensor.empty() : tensor<i32>
    %52 = linalg.generic {indexing_maps = [#map, #map, #map, #map], iterator_types = []} ins(%48, %50, %collapsed_8 : tensor<i1>, tensor<i32>, tensor<i32>) outs(%51 : tensor<i32>) {
    ^bb0(%in: i1, %in_10: i32, %in_11: i32, %out: i32):
      %62 = arith.select %in, %in_10, %in_11 : i32
      linalg.yield %62 : i32
    } -> tensor<i32>
    %extracted_9 = tensor.extract %52[] : tensor<i32>
    %53 = arith.index_cast %extracted_9 : i32 to index
    %54 = arith.maxsi %53, %c0 : index
    %55 = arith.minsi %54, %c2 : index
    %inserted_slice = tensor.insert_slice %extracted_slice_5 into %arg0[%55, 0] [2, 2] [1, 1] : tensor<2x2xf32> into tensor<4x5xf32>
    %56 = tensor.empty() : tensor<4x5xi32>
    %57 = linalg.generic {indexing_maps = [#map1], iterator_types = ["parallel", "parallel"]} outs(%56 : tensor<4x5xi32>) {
    ^bb0(%out: i32):
      %62 = linalg.index 0 : index
      %63 = arith.index_cast %62 : index to i32
      linalg.yield %63 : i32
    } -> tensor<4x5xi32>
    %58 = tensor.empty() : tensor<4x5xi1>
    %59 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%57, %10 : tensor<4x5xi32>, tensor<4x5xi32>) outs(%58 : tensor<4x5xi1>) {
    ^bb0(%in: i32, %in_10: i32, %out: i1):
      %62 = arith.cmpi sge, %in, %in_10 : i32
      linalg.yield %62 : i1
    } -> tensor<4x5xi1>
    %60 = tensor.empty() : tensor<4x5xf32>
    %61 = linalg.generic {indexing_maps = [#map1, #map1, #map1], iterator_types = ["parallel", "parallel"]} ins(%59, %arg0 : tensor<4x5xi1>, tensor<4x5xf32>) outs(%60 : tensor<4x5xf32>) {
    ^bb0(%in: i1, %in_10: f32, %out: f32):
      %62 = arith.select %in, %in_10, %cst_3 : f32
      linalg.yield %62 : f32
    } -> tensor<4x5xf32>
    return %15#1, %38, %collapsed_6, %inserted_slice, %61 : tensor<4xi32>, tensor<5x5xf32>, tensor<3x5xf32>, tensor<4x5xf32>, tensor<4x5xf32>
  }
}

