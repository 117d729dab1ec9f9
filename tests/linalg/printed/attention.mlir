#loc2 = loc("<stdin>":2:19)
#loc3 = loc("<stdin>":2:58)
#loc4 = loc("<stdin>":2:97)
#loc5 = loc(unknown)
#loc6 = loc("<stdin>":35:11)
#loc7 = loc("<stdin>":32:11)
#loc9 = loc("<stdin>":9:10)
#loc10 = loc("<stdin>":11:10)
#loc11 = loc("<stdin>":23:10)
#loc12 = loc("<stdin>":24:10)
#loc13 = loc("<stdin>":27:10)
#loc14 = loc("<stdin>":28:10)
#loc15 = loc("<stdin>":30:10)
#map = affine_map<(d0) -> (d0)>
#map1 = affine_map<(d0, d1) -> (0, d1)>
#map2 = affine_map<(d0, d1) -> (d0, 0)>
#map3 = affine_map<(d0, d1) -> (d0, d1)>
#map4 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>
#map5 = affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>
#map6 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map7 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map8 = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
#map9 = affine_map<(d0, d1, d2, d3) -> ()>
#map10 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
"builtin.module"() ({
  "func.func"() <{function_type = (tensor<2x3x?x16xf32>, tensor<2x3x?x16xf32>, tensor<2x3x?x16xf32>) -> tensor<2x3x?x16xf32>, sym_name = "main"}> ({
  ^bb0(%arg0: tensor<2x3x?x16xf32> loc("<stdin>":2:19), %arg1: tensor<2x3x?x16xf32> loc("<stdin>":2:58), %arg2: tensor<2x3x?x16xf32> loc("<stdin>":2:97)):
    %0 = "arith.constant"() <{value = 0 : i64}> : () -> i64 loc(#loc5)
    %1 = "arith.constant"() <{value = 2 : index}> : () -> index loc(#loc5)
    %2 = "arith.constant"() <{value = 0.000000e+00 : f32}> : () -> f32 loc(#loc5)
    %3 = "arith.constant"() <{value = 0xFF800000 : f32}> : () -> f32 loc(#loc6)
    %4 = "arith.constant"() <{value = dense<0xFF800000> : tensor<f32>}> : () -> tensor<f32> loc(#loc7)
    %5 = "arith.constant"() <{value = 2.500000e-01 : f32}> : () -> f32 loc(#loc5)
    %6 = "tensor.dim"(%arg0, %1) : (tensor<2x3x?x16xf32>, index) -> index loc(#loc8)
    %7 = "tensor.empty"(%6) : (index) -> tensor<?xi64> loc(#loc9)
    %8 = "linalg.generic"(%7) <{indexing_maps = [#map], iterator_types = [#linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 0, 1>}> ({
    ^bb0(%arg43: i64 loc("<stdin>":9:10)):
      %65 = "linalg.index"() <{dim = 0 : i64}> : () -> index loc(#loc9)
      %66 = "arith.index_cast"(%65) : (index) -> i64 loc(#loc9)
      "linalg.yield"(%66) : (i64) -> () loc(#loc9)
    }) : (tensor<?xi64>) -> tensor<?xi64> loc(#loc9)
    %9 = "tensor.expand_shape"(%8, %6) <{reassociation = [[0, 1]], static_output_shape = array<i64: 1, -9223372036854775808>}> : (tensor<?xi64>, index) -> tensor<1x?xi64> loc(#loc10)
    %10 = "tensor.expand_shape"(%8, %6) <{reassociation = [[0, 1]], static_output_shape = array<i64: -9223372036854775808, 1>}> : (tensor<?xi64>, index) -> tensor<?x1xi64> loc(#loc11)
    %11 = "tensor.empty"(%6, %6) : (index, index) -> tensor<?x?xi1> loc(#loc12)
    %12 = "linalg.generic"(%9, %10, %11) <{indexing_maps = [#map1, #map2, #map3], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%arg40: i64 loc("<stdin>":11:10), %arg41: i64 loc("<stdin>":23:10), %arg42: i1 loc("<stdin>":24:10)):
      %64 = "arith.cmpi"(%arg40, %arg41) <{predicate = 4 : i64}> : (i64, i64) -> i1 loc(#loc12)
      "linalg.yield"(%64) : (i1) -> () loc(#loc12)
    }) : (tensor<1x?xi64>, tensor<?x1xi64>, tensor<?x?xi1>) -> tensor<?x?xi1> loc(#loc12)
    %13 = "tensor.dim"(%arg1, %1) : (tensor<2x3x?x16xf32>, index) -> index loc(#loc13)
    %14 = "tensor.empty"(%13) : (index) -> tensor<2x3x16x?xf32> loc(#loc13)
    %15 = "linalg.transpose"(%arg1, %14) <{permutation = array<i64: 0, 1, 3, 2>}> ({
    ^bb0(%arg38: f32 loc("<stdin>":27:10), %arg39: f32 loc("<stdin>":27:10)):
      "linalg.yield"(%arg38) : (f32) -> () loc(#loc13)
    }) : (tensor<2x3x?x16xf32>, tensor<2x3x16x?xf32>) -> tensor<2x3x16x?xf32> loc(#loc13)
    %16 = "tensor.collapse_shape"(%arg0) <{reassociation = [[0, 1], [2], [3]]}> : (tensor<2x3x?x16xf32>) -> tensor<6x?x16xf32> loc(#loc14)
    %17 = "tensor.collapse_shape"(%15) <{reassociation = [[0, 1], [2], [3]]}> : (tensor<2x3x16x?xf32>) -> tensor<6x16x?xf32> loc(#loc14)
    %18 = "tensor.empty"(%6, %13) : (index, index) -> tensor<6x?x?xf32> loc(#loc14)
    %19 = "linalg.fill"(%2, %18) <{operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg36: f32 loc(unknown), %arg37: f32 loc(unknown)):
      "linalg.yield"(%arg36) : (f32) -> () loc(#loc5)
    }) : (f32, tensor<6x?x?xf32>) -> tensor<6x?x?xf32> loc(#loc14)
    %20 = "linalg.batch_matmul"(%16, %17, %19) <{indexing_maps = [#map4, #map5, #map6], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%arg33: f32 loc(unknown), %arg34: f32 loc(unknown), %arg35: f32 loc(unknown)):
      %62 = "arith.mulf"(%arg33, %arg34) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc5)
      %63 = "arith.addf"(%arg35, %62) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc5)
      "linalg.yield"(%63) : (f32) -> () loc(#loc5)
    }) : (tensor<6x?x16xf32>, tensor<6x16x?xf32>, tensor<6x?x?xf32>) -> tensor<6x?x?xf32> loc(#loc14)
    %21 = "tensor.expand_shape"(%20, %6, %13) <{reassociation = [[0, 1], [2], [3]], static_output_shape = array<i64: 2, 3, -9223372036854775808, -9223372036854775808>}> : (tensor<6x?x?xf32>, index, index) -> tensor<2x3x?x?xf32> loc(#loc14)
    %22 = "tensor.empty"(%6, %13) : (index, index) -> tensor<2x3x?x?xf32> loc(#loc15)
    %23 = "linalg.generic"(%21, %22) <{indexing_maps = [#map7, #map7], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg31: f32 loc("<stdin>":28:10), %arg32: f32 loc("<stdin>":30:10)):
      %61 = "arith.mulf"(%arg31, %5) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc15)
      "linalg.yield"(%61) : (f32) -> () loc(#loc15)
    }) : (tensor<2x3x?x?xf32>, tensor<2x3x?x?xf32>) -> tensor<2x3x?x?xf32> loc(#loc15)
    %24 = "arith.cmpi"(%6, %13) <{predicate = 0 : i64}> : (index, index) -> i1 loc(#loc7)
    "cf.assert"(%24) <{msg = "mismatched size for broadcast"}> : (i1) -> () loc(#loc7)
    %25 = "tensor.empty"(%6, %6) : (index, index) -> tensor<2x3x?x?xf32> loc(#loc7)
    %26 = "linalg.generic"(%12, %4, %23, %25) <{indexing_maps = [#map8, #map9, #map7, #map7], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 3, 1>}> ({
    ^bb0(%arg27: i1 loc("<stdin>":24:10), %arg28: f32 loc("<stdin>":32:11), %arg29: f32 loc("<stdin>":30:10), %arg30: f32 loc("<stdin>":32:11)):
      %60 = "arith.select"(%arg27, %arg28, %arg29) : (i1, f32, f32) -> f32 loc(#loc7)
      "linalg.yield"(%60) : (f32) -> () loc(#loc7)
    }) : (tensor<?x?xi1>, tensor<f32>, tensor<2x3x?x?xf32>, tensor<2x3x?x?xf32>) -> tensor<2x3x?x?xf32> loc(#loc7)
    %27 = "tensor.empty"(%6) : (index) -> tensor<2x3x?xi64> loc(#loc6)
    %28 = "linalg.fill"(%0, %27) <{operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg25: i64 loc(unknown), %arg26: i64 loc(unknown)):
      "linalg.yield"(%arg25) : (i64) -> () loc(#loc5)
    }) : (i64, tensor<2x3x?xi64>) -> tensor<2x3x?xi64> loc(#loc6)
    %29 = "tensor.empty"(%6) : (index) -> tensor<2x3x?xf32> loc(#loc6)
    %30 = "linalg.fill"(%3, %29) <{operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg23: f32 loc(unknown), %arg24: f32 loc(unknown)):
      "linalg.yield"(%arg23) : (f32) -> () loc(#loc5)
    }) : (f32, tensor<2x3x?xf32>) -> tensor<2x3x?xf32> loc(#loc6)
    %31:2 = "linalg.generic"(%26, %30, %28) <{indexing_maps = [#map7, #map6, #map6], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>], operandSegmentSizes = array<i32: 1, 2>}> ({
    ^bb0(%arg20: f32 loc("<stdin>":32:11), %arg21: f32 loc("<stdin>":35:11), %arg22: i64 loc("<stdin>":35:11)):
      %55 = "linalg.index"() <{dim = 3 : i64}> : () -> index loc(#loc6)
      %56 = "arith.index_cast"(%55) : (index) -> i64 loc(#loc6)
      %57 = "arith.maximumf"(%arg20, %arg21) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc6)
      %58 = "arith.cmpf"(%arg20, %arg21) <{fastmath = #arith.fastmath<none>, predicate = 2 : i64}> : (f32, f32) -> i1 loc(#loc6)
      %59 = "arith.select"(%58, %56, %arg22) : (i1, i64, i64) -> i64 loc(#loc6)
      "linalg.yield"(%57, %59) : (f32, i64) -> () loc(#loc6)
    }) : (tensor<2x3x?x?xf32>, tensor<2x3x?xf32>, tensor<2x3x?xi64>) -> (tensor<2x3x?xf32>, tensor<2x3x?xi64>) loc(#loc6)
    %32 = "tensor.expand_shape"(%31#0, %6) <{reassociation = [[0], [1], [2, 3]], static_output_shape = array<i64: 2, 3, -9223372036854775808, 1>}> : (tensor<2x3x?xf32>, index) -> tensor<2x3x?x1xf32> loc(#loc6)
    %33 = "linalg.generic"(%26, %32, %25) <{indexing_maps = [#map7, #map10, #map7], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%arg17: f32 loc("<stdin>":32:11), %arg18: f32 loc("<stdin>":35:11), %arg19: f32 loc("<stdin>":35:11)):
      %54 = "arith.subf"(%arg17, %arg18) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc6)
      "linalg.yield"(%54) : (f32) -> () loc(#loc6)
    }) : (tensor<2x3x?x?xf32>, tensor<2x3x?x1xf32>, tensor<2x3x?x?xf32>) -> tensor<2x3x?x?xf32> loc(#loc6)
    %34 = "linalg.generic"(%33, %25) <{indexing_maps = [#map7, #map7], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg15: f32 loc("<stdin>":35:11), %arg16: f32 loc("<stdin>":35:11)):
      %53 = "math.exp"(%arg15) <{fastmath = #arith.fastmath<none>}> : (f32) -> f32 loc(#loc6)
      "linalg.yield"(%53) : (f32) -> () loc(#loc6)
    }) : (tensor<2x3x?x?xf32>, tensor<2x3x?x?xf32>) -> tensor<2x3x?x?xf32> loc(#loc6)
    %35 = "tensor.empty"(%6) : (index) -> tensor<2x3x?x1xf32> loc(#loc6)
    %36 = "linalg.fill"(%2, %35) <{operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg13: f32 loc(unknown), %arg14: f32 loc(unknown)):
      "linalg.yield"(%arg13) : (f32) -> () loc(#loc5)
    }) : (f32, tensor<2x3x?x1xf32>) -> tensor<2x3x?x1xf32> loc(#loc6)
    %37 = "linalg.generic"(%34, %36) <{indexing_maps = [#map7, #map10], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<reduction>], operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg11: f32 loc("<stdin>":35:11), %arg12: f32 loc("<stdin>":35:11)):
      %52 = "arith.addf"(%arg11, %arg12) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc6)
      "linalg.yield"(%52) : (f32) -> () loc(#loc6)
    }) : (tensor<2x3x?x?xf32>, tensor<2x3x?x1xf32>) -> tensor<2x3x?x1xf32> loc(#loc6)
    %38 = "linalg.generic"(%34, %37, %25) <{indexing_maps = [#map7, #map10, #map7], iterator_types = [#linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>, #linalg.iterator_type<parallel>], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%arg8: f32 loc("<stdin>":35:11), %arg9: f32 loc("<stdin>":35:11), %arg10: f32 loc("<stdin>":35:11)):
      %51 = "arith.divf"(%arg8, %arg9) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc6)
      "linalg.yield"(%51) : (f32) -> () loc(#loc6)
    }) : (tensor<2x3x?x?xf32>, tensor<2x3x?x1xf32>, tensor<2x3x?x?xf32>) -> tensor<2x3x?x?xf32> loc(#loc6)
    %39 = "tensor.dim"(%arg2, %1) : (tensor<2x3x?x16xf32>, index) -> index loc(#loc16)
    %40 = "arith.index_cast"(%6) : (index) -> i64 loc(#loc16)
    %41 = "arith.index_cast"(%39) : (index) -> i64 loc(#loc16)
    %42 = "arith.cmpi"(%40, %41) <{predicate = 0 : i64}> : (i64, i64) -> i1 loc(#loc16)
    "cf.assert"(%42) <{msg = "mismatching contracting dimension"}> : (i1) -> () loc(#loc16)
    %43 = "tensor.collapse_shape"(%38) <{reassociation = [[0, 1], [2], [3]]}> : (tensor<2x3x?x?xf32>) -> tensor<6x?x?xf32> loc(#loc16)
    %44 = "tensor.collapse_shape"(%arg2) <{reassociation = [[0, 1], [2], [3]]}> : (tensor<2x3x?x16xf32>) -> tensor<6x?x16xf32> loc(#loc16)
    %45 = "tensor.empty"(%6) : (index) -> tensor<6x?x16xf32> loc(#loc16)
    %46 = "linalg.fill"(%2, %45) <{operandSegmentSizes = array<i32: 1, 1>}> ({
    ^bb0(%arg6: f32 loc(unknown), %arg7: f32 loc(unknown)):
      "linalg.yield"(%arg6) : (f32) -> () loc(#loc5)
    }) : (f32, tensor<6x?x16xf32>) -> tensor<6x?x16xf32> loc(#loc16)
    %47 = "linalg.batch_matmul"(%43, %44, %46) <{indexing_maps = [#map4, #map5, #map6], operandSegmentSizes = array<i32: 2, 1>}> ({
    ^bb0(%arg3: f32 loc(unknown), %arg4: f32 loc(unknown), %arg5: f32 loc(unknown)):
      %49 = "arith.mulf"(%arg3, %arg4) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc5)
      %50 = "arith.addf"(%arg5, %49) <{fastmath = #arith.fastmath<none>}> : (f32, f32) -> f32 loc(#loc5)
      "linalg.yield"(%50) : (f32) -> () loc(#loc5)
    }) : (tensor<6x?x?xf32>, tensor<6x?x16xf32>, tensor<6x?x16xf32>) -> tensor<6x?x16xf32> loc(#loc16)
    %48 = "tensor.expand_shape"(%47, %6) <{reassociation = [[0, 1], [2], [3]], static_output_shape = array<i64: 2, 3, -9223372036854775808, 16>}> : (tensor<6x?x16xf32>, index) -> tensor<2x3x?x16xf32> loc(#loc16)
    "func.return"(%48) : (tensor<2x3x?x16xf32>) -> () loc(#loc17)
  }) : () -> () loc(#loc1)
}) : () -> () loc(#loc)
#loc = loc("<stdin>":1:1)
#loc1 = loc("<stdin>":2:3)
#loc8 = loc("<stdin>":4:10)
#loc16 = loc("<stdin>":36:11)
#loc17 = loc("<stdin>":37:5)

