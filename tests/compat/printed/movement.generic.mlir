"builtin.module"() ({
  "func.func"() <{sym_name = "main", function_type = (tensor<4x6xf32>, tensor<4x2xf32>, tensor<6xf32>, tensor<3xi32>, tensor<4x2xi32>, tensor<3x6xf32>) -> (tensor<2x12xf32>, tensor<2x3x6xf32>, tensor<6x4xf32>, tensor<4x3xf32>, tensor<3x6xf32>, tensor<4x2xf32>, tensor<4x3xf32>, tensor<4x6xf32>, tensor<4x14xf32>, tensor<2x3xi32>, tensor<3x6xf32>, tensor<4x2xf32>, tensor<4x6xf32>)}> ({
  ^bb0(%x: tensor<4x6xf32> loc(unknown), %y: tensor<4x2xf32> loc(unknown), %row: tensor<6xf32> loc(unknown), %rows: tensor<3xi32> loc(unknown), %along: tensor<4x2xi32> loc(unknown), %updates: tensor<3x6xf32> loc(unknown)):
    %reshaped = "opf.reshape"(%x) : (tensor<4x6xf32>) -> tensor<2x12xf32> loc("movement.mlir":7:3)
    %spread = "opf.broadcast"(%row) : (tensor<6xf32>) -> tensor<2x3x6xf32> loc("movement.mlir":8:3)
    %turned = "opf.transpose"(%x) <{perm = [1 : i64, 0 : i64]}> : (tensor<4x6xf32>) -> tensor<6x4xf32> loc("movement.mlir":9:3)
    %middle = "opf.slice"(%x) <{axis = 1 : i64, start = 1 : i64, stop = 4 : i64}> : (tensor<4x6xf32>) -> tensor<4x3xf32> loc("movement.mlir":10:3)
    %tail = "opf.slice"(%x) <{axis = 0 : i64, start = -3 : i64}> : (tensor<4x6xf32>) -> tensor<3x6xf32> loc("movement.mlir":11:3)
    %head = "opf.slice"(%x) <{axis = -1 : i64, stop = 2 : i64}> : (tensor<4x6xf32>) -> tensor<4x2xf32> loc("movement.mlir":12:3)
    %even = "opf.slice"(%x) <{axis = 1 : i64, step = 2 : i64}> : (tensor<4x6xf32>) -> tensor<4x3xf32> loc("movement.mlir":13:3)
    %backwards = "opf.slice"(%x) <{axis = 0 : i64, step = -1 : i64}> : (tensor<4x6xf32>) -> tensor<4x6xf32> loc("movement.mlir":14:3)
    %joined = "opf.concat"(%x, %y, %x) <{axis = 1 : i64}> : (tensor<4x6xf32>, tensor<4x2xf32>, tensor<4x6xf32>) -> tensor<4x14xf32> loc("movement.mlir":15:3)
    %counted = "opf.iota"() <{axis = 1 : i64}> : () -> tensor<2x3xi32> loc("movement.mlir":16:3)
    %taken = "opf.take"(%x, %rows) <{axis = 0 : i64}> : (tensor<4x6xf32>, tensor<3xi32>) -> tensor<3x6xf32> loc("movement.mlir":17:3)
    %gathered = "opf.take_along"(%x, %along) <{axis = 1 : i64}> : (tensor<4x6xf32>, tensor<4x2xi32>) -> tensor<4x2xf32> loc("movement.mlir":18:3)
    %written = "opf.put"(%x, %rows, %updates) <{axis = 0 : i64}> : (tensor<4x6xf32>, tensor<3xi32>, tensor<3x6xf32>) -> tensor<4x6xf32> loc("movement.mlir":19:3)
    "func.return"(%reshaped, %spread, %turned, %middle, %tail, %head, %even, %backwards, %joined, %counted, %taken, %gathered, %written) : (tensor<2x12xf32>, tensor<2x3x6xf32>, tensor<6x4xf32>, tensor<4x3xf32>, tensor<3x6xf32>, tensor<4x2xf32>, tensor<4x3xf32>, tensor<4x6xf32>, tensor<4x14xf32>, tensor<2x3xi32>, tensor<3x6xf32>, tensor<4x2xf32>, tensor<4x6xf32>) -> () loc("movement.mlir":20:3)
  }) : () -> () loc("movement.mlir":3:1)
}) : () -> () loc(unknown)
