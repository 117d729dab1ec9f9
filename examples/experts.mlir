// A mixture-of-experts block, as in Qwen3: each token goes to 4 of 16 experts, whose outputs are weighted and summed.
// After the router's product it takes four launches, or five for many tokens.
// input: x=24x256

!tokens = tensor<?x256xbf16>
!inner = tensor<?x128xbf16>
!choices = tensor<?xi32>
!weights = tensor<?x4xf32>

func.func @main(%x: !tokens, %router: tensor<256x16xbf16>, %gate: tensor<16x256x128xbf16>,
                %up: tensor<16x256x128xbf16>, %down: tensor<16x128x256xbf16>) -> !tokens {
  %logits = opf.matmul %x, %router : (!tokens, tensor<256x16xbf16>) -> tensor<?x16xf32>
  %scores = opf.softmax %logits {axis = 1} : (tensor<?x16xf32>) -> tensor<?x16xf32>
  %best, %ids = opf.topk %scores {k = 4} : (tensor<?x16xf32>) -> (!weights, tensor<?x4xi32>)
  %total = opf.reduce %best {kind = "sum", axes = [1], keepdims} : (!weights) -> tensor<?x1xf32>
  %weights = opf.div %best, %total : (!weights, tensor<?x1xf32>) -> !weights

  // Sort the choices by expert, and count those before each expert.
  %choices = opf.reshape %ids : (tensor<?x4xi32>) -> !choices
  %sorted, %order = opf.sort %choices {axis = 0} : (!choices) -> (!choices, !choices)
  %experts = opf.iota {axis = 0} : () -> tensor<17x1xi32>
  %is_before = opf.compare %sorted, %experts {predicate = "lt"} : (!choices, tensor<17x1xi32>) -> tensor<17x?xi1>
  %ones = opf.cast %is_before : (tensor<17x?xi1>) -> tensor<17x?xi32>
  %offsets = opf.reduce %ones {kind = "sum", axes = [1]} : (tensor<17x?xi32>) -> tensor<17xi32>

  %four = arith.constant dense<4> : tensor<i32>
  %token = opf.div %order, %four : (!choices, tensor<i32>) -> !choices
  %rows = opf.take %x, %token {axis = 0} : (!tokens, !choices) -> !tokens
  %g = opf.grouped_matmul %rows, %gate, %offsets : (!tokens, tensor<16x256x128xbf16>, tensor<17xi32>) -> !inner
  %u = opf.grouped_matmul %rows, %up, %offsets : (!tokens, tensor<16x256x128xbf16>, tensor<17xi32>) -> !inner
  %s = opf.silu %g : (!inner) -> !inner
  %h = opf.mul %s, %u : (!inner, !inner) -> !inner
  %d = opf.grouped_matmul %h, %down, %offsets : (!inner, tensor<16x128x256xbf16>, tensor<17xi32>) -> !tokens

  // Every row of %rows is overwritten, so it only lends its shape.
  %unsorted = opf.put %rows, %order, %d {axis = 0} : (!tokens, !choices, !tokens) -> !tokens
  %by_token = opf.reshape %unsorted : (!tokens) -> tensor<?x4x256xbf16>
  %wide = opf.cast %by_token : (tensor<?x4x256xbf16>) -> tensor<?x4x256xf32>
  %column = opf.reshape %weights : (!weights) -> tensor<?x4x1xf32>
  %weighted = opf.mul %wide, %column : (tensor<?x4x256xf32>, tensor<?x4x1xf32>) -> tensor<?x4x256xf32>
  %sum = opf.reduce %weighted {kind = "sum", axes = [1]} : (tensor<?x4x256xf32>) -> tensor<?x256xf32>
  %narrow = opf.cast %sum : (tensor<?x256xf32>) -> !tokens
  %y = opf.add %x, %narrow : (!tokens, !tokens) -> !tokens
  return %y : !tokens
}
