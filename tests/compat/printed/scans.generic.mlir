"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<3x8xf32>, tensor<6xi8>, tensor<8xf32>, tensor<4x16xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<4xf32>) -> (tensor<3x8xf32>, tensor<3x8xf32>, tensor<3x8xf32>, tensor<24xf32>, tensor<6xi32>, tensor<3x8xf32>, tensor<3x8xf32>, tensor<8xf32>, tensor<8xi32>, tensor<3x8xf32>, tensor<3x8xi32>, tensor<3x3xf32>, tensor<3x3xi32>, tensor<4xi32>)}> ({
  ^bb0(%x: tensor<3x8xf32> loc(unknown), %counts: tensor<6xi8> loc(unknown), %ties: tensor<8xf32> loc(unknown), %logits: tensor<4x16xf32> loc(unknown), %u: tensor<4xf32> loc(unknown), %temperature: tensor<4xf32> loc(unknown), %top_k: tensor<4xi32> loc(unknown), %top_p: tensor<4xf32> loc(unknown)):
    %cumsum = "opf.cumsum"(%x) <{axis = 1 : i64}> : (tensor<3x8xf32>) -> tensor<3x8xf32> loc("scans.mlir":7:3)
    %exclusive = "opf.cumsum"(%x) <{axis = 0 : i64, exclusive}> : (tensor<3x8xf32>) -> tensor<3x8xf32> loc("scans.mlir":8:3)
    %reversed = "opf.cumsum"(%x) <{axis = -1 : i64, reverse}> : (tensor<3x8xf32>) -> tensor<3x8xf32> loc("scans.mlir":9:3)
    %flattened = "opf.cumsum"(%x) : (tensor<3x8xf32>) -> tensor<24xf32> loc("scans.mlir":10:3)
    %widened = "opf.cumsum"(%counts) <{axis = 0 : i64}> : (tensor<6xi8>) -> tensor<6xi32> loc("scans.mlir":11:3)
    %cumprod = "opf.cumprod"(%x) <{axis = 1 : i64}> : (tensor<3x8xf32>) -> tensor<3x8xf32> loc("scans.mlir":12:3)
    %both = "opf.cumprod"(%x) <{axis = 1 : i64, exclusive, reverse}> : (tensor<3x8xf32>) -> tensor<3x8xf32> loc("scans.mlir":13:3)
    %sorted, %order = "opf.sort"(%ties) <{axis = 0 : i64}> : (tensor<8xf32>) -> (tensor<8xf32>, tensor<8xi32>) loc("scans.mlir":14:3)
    %falling, %falling_order = "opf.sort"(%x) <{axis = 0 : i64, descending}> : (tensor<3x8xf32>) -> (tensor<3x8xf32>, tensor<3x8xi32>) loc("scans.mlir":15:3)
    %best, %best_order = "opf.topk"(%x) <{k = 3 : i64}> : (tensor<3x8xf32>) -> (tensor<3x3xf32>, tensor<3x3xi32>) loc("scans.mlir":16:3)
    %tokens = "opf.sample"(%logits, %u, %temperature, %top_k, %top_p) : (tensor<4x16xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<4xf32>) -> tensor<4xi32> loc("scans.mlir":17:3)
    "func.return"(%cumsum, %exclusive, %reversed, %flattened, %widened, %cumprod, %both, %sorted, %order, %falling, %falling_order, %best, %best_order, %tokens) : (tensor<3x8xf32>, tensor<3x8xf32>, tensor<3x8xf32>, tensor<24xf32>, tensor<6xi32>, tensor<3x8xf32>, tensor<3x8xf32>, tensor<8xf32>, tensor<8xi32>, tensor<3x8xf32>, tensor<3x8xi32>, tensor<3x3xf32>, tensor<3x3xi32>, tensor<4xi32>) -> () loc("scans.mlir":19:3)
  }) : () -> () loc("scans.mlir":3:1)
}) : () -> () loc(unknown)
