"builtin.module"() ({
  "func.func"() <{sym_name = "double", function_type = (tensor<?x4xf32>) -> tensor<?x4xf32>, sym_visibility = "private"}> ({
  ^bb0(%x: tensor<?x4xf32> loc(unknown)):
    %y = "opf.add"(%x, %x) : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32> loc("sizes.mlir":3:3)
    "func.return"(%y) : (tensor<?x4xf32>) -> () loc("sizes.mlir":4:3)
  }) : () -> () loc("sizes.mlir":2:1)
  "func.func"() <{sym_name = "main", function_type = (tensor<?x4xf32>, tensor<?x1xf32>, index, tensor<8x4xf32>, tensor<?xi32>, tensor<0x4xf32>) -> (tensor<?x4xf32>, tensor<?xf32>, tensor<?x?xf32>, tensor<?x?x4xf32>, tensor<?xi64>, tensor<?x4xf32>, tensor<8x4xf32>, tensor<0x4xf32>), arg_attrs = [{opf.dims = ["tokens", ""]}, {opf.dims = ["tokens", ""]}, {}, {opf.donate}, {opf.dims = ["tokens"]}, {}]}> ({
  ^bb0(%x: tensor<?x4xf32> loc(unknown), %scale: tensor<?x1xf32> loc(unknown), %n: index loc(unknown), %cache: tensor<8x4xf32> loc(unknown), %slots: tensor<?xi32> loc(unknown), %nothing: tensor<0x4xf32> loc(unknown)):
    %c0 = "arith.constant"() <{value = 0 : index}> : () -> index loc("sizes.mlir":11:3)
    %c2 = "arith.constant"() <{value = 2 : index}> : () -> index loc("sizes.mlir":12:3)
    %tokens = "tensor.dim"(%x, %c0) : (tensor<?x4xf32>, index) -> index loc("sizes.mlir":13:3)
    %sum = "arith.addi"(%tokens, %n) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index loc("sizes.mlir":14:3)
    %difference = "arith.subi"(%tokens, %n) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index loc("sizes.mlir":15:3)
    %product = "arith.muli"(%tokens, %c2) <{overflowFlags = #arith.overflow<none>}> : (index, index) -> index loc("sizes.mlir":16:3)
    %half = "arith.floordivsi"(%sum, %c2) : (index, index) -> index loc("sizes.mlir":17:3)
    %least = "arith.minsi"(%tokens, %n) : (index, index) -> index loc("sizes.mlir":18:3)
    %most = "arith.maxsi"(%difference, %half) : (index, index) -> index loc("sizes.mlir":19:3)
    %scaled = "opf.mul"(%x, %scale) : (tensor<?x4xf32>, tensor<?x1xf32>) -> tensor<?x4xf32> loc("sizes.mlir":20:3)
    %doubled = "func.call"(%scaled) <{callee = @double}> : (tensor<?x4xf32>) -> tensor<?x4xf32> loc("sizes.mlir":21:3)
    %flat = "opf.reshape"(%x) : (tensor<?x4xf32>) -> tensor<?xf32> loc("sizes.mlir":22:3)
    %pairs = "opf.reshape"(%x, %product, %c2) : (tensor<?x4xf32>, index, index) -> tensor<?x?xf32> loc("sizes.mlir":23:3)
    %spread = "opf.broadcast"(%x, %half, %tokens) : (tensor<?x4xf32>, index, index) -> tensor<?x?x4xf32> loc("sizes.mlir":24:3)
    %counted = "opf.iota"(%sum) <{axis = 0 : i64}> : (index) -> tensor<?xi64> loc("sizes.mlir":25:3)
    %window = "opf.slice"(%x, %least, %most) <{axis = 0 : i64}> : (tensor<?x4xf32>, index, index) -> tensor<?x4xf32> loc("sizes.mlir":26:3)
    %updated = "opf.put"(%cache, %slots, %x) <{axis = 0 : i64}> : (tensor<8x4xf32>, tensor<?xi32>, tensor<?x4xf32>) -> tensor<8x4xf32> loc("sizes.mlir":27:3)
    %empty = "opf.exp"(%nothing) : (tensor<0x4xf32>) -> tensor<0x4xf32> loc("sizes.mlir":29:3)
    "func.return"(%doubled, %flat, %pairs, %spread, %counted, %window, %updated, %empty) : (tensor<?x4xf32>, tensor<?xf32>, tensor<?x?xf32>, tensor<?x?x4xf32>, tensor<?xi64>, tensor<?x4xf32>, tensor<8x4xf32>, tensor<0x4xf32>) -> () loc("sizes.mlir":30:3)
  }) : () -> () loc("sizes.mlir":7:1)
}) : () -> () loc(unknown)
