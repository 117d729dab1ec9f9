#map = affine_map<(d0, d1, d2) -> (d0, d1)>
#map1 = affine_map<(d0, d1, d2) -> (d0, d1, d2)>
module {
  func.func @main(%arg0: tensor<?x2xi64>) -> tensor<?x2x4xf32> {
    %c0 = arith.constant 0 : index
    %c10 = arith.constant 10 : index
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant dense_resource<torch_tensor_10_4_torch.float32> : tensor<10x4xf32>
    %dim = tensor.dim %arg0, %c0 : tensor<?x2xi64>
    %0 = tensor.empty(%dim) : tensor<?x2x4xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%arg0 : tensor<?x2xi64>) outs(%0 : tensor<?x2x4xf32>) {
    ^bb0(%in: i64, %out: f32):
      %3 = arith.index_cast %in : i64 to index
      %4 = linalg.index 2 : index
      %5 = arith.cmpi slt, %3, %c10 : index
      cf.assert %5, "index must be smaller than dim size"
      %6 = arith.cmpi sge, %in, %c0_i64 : i64
      cf.assert %6, "index must be larger or equal to 0"
      %extracted = tensor.extract %cst_0[%3, %4] : tensor<10x4xf32>
      linalg.yield %extracted : f32
    } -> tensor<?x2x4xf32>
    %2 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel"]} ins(%1 : tensor<?x2x4xf32>) outs(%0 : tensor<?x2x4xf32>) {
    ^bb0(%in: f32, %out: f32):
      %3 = arith.cmpf ugt, %in, %cst : f32
      %4 = arith.select %3, %in, %cst : f32
      linalg.yield %4 : f32
    } -> tensor<?x2x4xf32>
    return %2 : tensor<?x2x4xf32>
  }
}

{-#
  dialect_resources: {
    builtin: {
      torch_tensor_10_4_torch.float32: "0x040000005827A23E99A562BFD2A225BF0DC6C63D254FEE3E8696ACBEFDEF5EBF2576C7BE1896E9BF8AFA0EBFBB3AACBE0020E7BF236A92BF4CDD943FCED49F3E548E00C04DEC3BBF5CC88A3F83A5BD3ED14D583FCE48FC3E4F9F053F072AF8BFD24B3FBEA3ED17BF323895BF0EEA103F1BB9CF3FBB4A84BDCC471FBF32245E3FA14E92BE46B31A3F8A80973D31E54CBF7D3CC7BDB027C4BFBC30C3BE9699D5BFAF208B3F"
    }
  }
#-}

