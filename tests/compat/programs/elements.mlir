// Every element type, the casts between them, and the spellings of a constant.
func.func @main(%i8: tensor<4xi8>, %i16: tensor<4xi16>, %i32: tensor<4xi32>, %i64: tensor<4xi64>, %f16: tensor<4xf16>,
    %bf16: tensor<4xbf16>, %f32: tensor<4xf32>, %f64: tensor<4xf64>, %i1: tensor<4xi1>, %wild: tensor<6xf32>, %n: index)
    -> (tensor<4xi8>, tensor<4xi16>, tensor<4xi32>, tensor<4xi64>, tensor<4xf16>, tensor<4xbf16>, tensor<4xf32>,
    tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>,
    tensor<4xf64>, tensor<4xf64>, tensor<4xi1>, tensor<4xi8>, tensor<4xi16>, tensor<4xi32>, tensor<4xi64>,
    tensor<4xf16>, tensor<4xbf16>, tensor<4xf32>, tensor<6xi8>, tensor<6xf32>, tensor<6xf32>, tensor<i32>,
    tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<4xi1>) {
  %twice_i8 = opf.add %i8, %i8 : (tensor<4xi8>, tensor<4xi8>) -> tensor<4xi8>
  %twice_i16 = opf.add %i16, %i16 : (tensor<4xi16>, tensor<4xi16>) -> tensor<4xi16>
  %twice_i32 = opf.add %i32, %i32 : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
  %twice_i64 = opf.add %i64, %i64 : (tensor<4xi64>, tensor<4xi64>) -> tensor<4xi64>
  %twice_f16 = opf.add %f16, %f16 : (tensor<4xf16>, tensor<4xf16>) -> tensor<4xf16>
  %twice_bf16 = opf.add %bf16, %bf16 : (tensor<4xbf16>, tensor<4xbf16>) -> tensor<4xbf16>
  %twice_f32 = opf.add %f32, %f32 : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %twice_f64 = opf.add %f64, %f64 : (tensor<4xf64>, tensor<4xf64>) -> tensor<4xf64>
  %from_i1 = opf.cast %i1 : (tensor<4xi1>) -> tensor<4xf64>
  %from_i8 = opf.cast %i8 : (tensor<4xi8>) -> tensor<4xf64>
  %from_i16 = opf.cast %i16 : (tensor<4xi16>) -> tensor<4xf64>
  %from_i32 = opf.cast %i32 : (tensor<4xi32>) -> tensor<4xf64>
  %from_i64 = opf.cast %i64 : (tensor<4xi64>) -> tensor<4xf64>
  %from_f16 = opf.cast %f16 : (tensor<4xf16>) -> tensor<4xf64>
  %from_bf16 = opf.cast %bf16 : (tensor<4xbf16>) -> tensor<4xf64>
  %from_f32 = opf.cast %f32 : (tensor<4xf32>) -> tensor<4xf64>
  %to_i1 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xi1>
  %to_i8 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xi8>
  %to_i16 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xi16>
  %to_i32 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xi32>
  %to_i64 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xi64>
  %to_f16 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xf16>
  %to_bf16 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xbf16>
  %to_f32 = opf.cast %f64 : (tensor<4xf64>) -> tensor<4xf32>
  %saturated = opf.cast %wild : (tensor<6xf32>) -> tensor<6xi8>
  %zero = arith.constant dense<0.0> : tensor<f32>
  %max_keeps_nan = opf.max %wild, %zero : (tensor<6xf32>, tensor<f32>) -> tensor<6xf32>
  %relu_keeps_nan = opf.relu %wild : (tensor<6xf32>) -> tensor<6xf32>
  %from_index = opf.cast %n : (index) -> tensor<i32>
  %listed = arith.constant dense<[1.5, -2.0, 0.25, 8.0]> : tensor<4xf32>
  %plus_listed = opf.add %f32, %listed : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  %minus_inf = arith.constant dense<0xFF800000> : tensor<f32>
  %lowest = opf.min %f32, %minus_inf : (tensor<4xf32>, tensor<f32>) -> tensor<4xf32>
  %bytes = arith.constant dense<"0x01000000020000000300000004000000"> : tensor<4xi32>
  %plus_bytes = opf.add %i32, %bytes : (tensor<4xi32>, tensor<4xi32>) -> tensor<4xi32>
  %flags = arith.constant dense<[true, false, true, false]> : tensor<4xi1>
  %flipped = opf.xor %i1, %flags : (tensor<4xi1>, tensor<4xi1>) -> tensor<4xi1>
  return %twice_i8, %twice_i16, %twice_i32, %twice_i64, %twice_f16, %twice_bf16, %twice_f32, %twice_f64, %from_i1,
    %from_i8, %from_i16, %from_i32, %from_i64, %from_f16, %from_bf16, %from_f32, %to_i1, %to_i8, %to_i16, %to_i32,
    %to_i64, %to_f16, %to_bf16, %to_f32, %saturated, %max_keeps_nan, %relu_keeps_nan, %from_index, %plus_listed,
    %lowest, %plus_bytes, %flipped : tensor<4xi8>, tensor<4xi16>, tensor<4xi32>, tensor<4xi64>, tensor<4xf16>,
    tensor<4xbf16>, tensor<4xf32>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>,
    tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xf64>, tensor<4xi1>, tensor<4xi8>, tensor<4xi16>,
    tensor<4xi32>, tensor<4xi64>, tensor<4xf16>, tensor<4xbf16>, tensor<4xf32>, tensor<6xi8>, tensor<6xf32>,
    tensor<6xf32>, tensor<i32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<4xi1>
}
