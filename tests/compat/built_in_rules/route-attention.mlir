// Each function is named after a rule of the pass route-attention, and makes that rule fire.
!m = tensor<4x8xf32>
!q = tensor<1x4x2x8xf32>

func.func @mask_is_causal(%q: !q, %k: !q, %v: !q) -> !q {
  %rows = opf.iota {axis = 0} : () -> tensor<4x4xi32>
  %columns = opf.iota {axis = 1} : () -> tensor<4x4xi32>
  %causal = opf.compare %columns, %rows {predicate = "le"} : (tensor<4x4xi32>, tensor<4x4xi32>) -> tensor<4x4xi1>
  %y = opf.attention %q, %k, %v, %causal : (!q, !q, !q, tensor<4x4xi1>) -> !q
  return %y : !q
}

func.func @split_mask(%q: !q, %k: !q, %v: !q, %padding: tensor<4xi1>) -> !q {
  %rows = opf.iota {axis = 0} : () -> tensor<4x4xi32>
  %columns = opf.iota {axis = 1} : () -> tensor<4x4xi32>
  %causal = opf.compare %columns, %rows {predicate = "le"} : (tensor<4x4xi32>, tensor<4x4xi32>) -> tensor<4x4xi1>
  %mask = opf.and %causal, %padding : (tensor<4x4xi1>, tensor<4xi1>) -> tensor<4x4xi1>
  %y = opf.attention %q, %k, %v, %mask : (!q, !q, !q, tensor<4x4xi1>) -> !q
  return %y : !q
}

func.func @group_repeated_heads(%q: tensor<1x4x4x8xf32>, %kv: tensor<1x4x2x1x8xf32>) -> tensor<1x4x4x8xf32> {
  %spread = opf.broadcast %kv : (tensor<1x4x2x1x8xf32>) -> tensor<1x4x2x2x8xf32>
  %repeated = opf.reshape %spread : (tensor<1x4x2x2x8xf32>) -> tensor<1x4x4x8xf32>
  %y = opf.attention %q, %repeated, %repeated
    : (tensor<1x4x4x8xf32>, tensor<1x4x4x8xf32>, tensor<1x4x4x8xf32>) -> tensor<1x4x4x8xf32>
  return %y : tensor<1x4x4x8xf32>
}

func.func @dense_attention(%q: !q, %k: !q, %v: !q) -> !q {
  %y = opf.attention %q, %k, %v : (!q, !q, !q) -> !q
  return %y : !q
}

func.func @packed_attention(%q: tensor<4x2x8xf32>) -> tensor<4x2x8xf32> {
  %starts = arith.constant dense<[0, 1, 4]> : tensor<3xi32>
  %y = opf.varlen_attention %q, %q, %q, %starts, %starts
    : (tensor<4x2x8xf32>, tensor<4x2x8xf32>, tensor<4x2x8xf32>, tensor<3xi32>, tensor<3xi32>) -> tensor<4x2x8xf32>
  return %y : tensor<4x2x8xf32>
}

func.func @paged_attention(%q: tensor<4x2x8xf32>, %pool: !q) -> tensor<4x2x8xf32> {
  %starts = arith.constant dense<[0, 4]> : tensor<2xi32>
  %table = arith.constant dense<0> : tensor<1x1xi32>
  %lens = arith.constant dense<4> : tensor<1xi32>
  %y = opf.paged_attention %q, %pool, %pool, %starts, %table, %lens
    : (tensor<4x2x8xf32>, !q, !q, tensor<2xi32>, tensor<1x1xi32>, tensor<1xi32>) -> tensor<4x2x8xf32>
  return %y : tensor<4x2x8xf32>
}

func.func @spelled_out_attention(%q: !m, %keys: tensor<8x4xf32>, %v: !m) -> !m {
  %scores = opf.matmul %q, %keys : (!m, tensor<8x4xf32>) -> tensor<4x4xf32>
  %weights = opf.softmax %scores {axis = -1} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = opf.matmul %weights, %v : (tensor<4x4xf32>, !m) -> !m
  return %y : !m
}
