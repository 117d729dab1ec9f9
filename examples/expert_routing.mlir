// Sends each token to 2 of 8 experts, with no host read. It gives the gates, where each expert's rows start,
// the choice that each row serves, and the rows themselves, grouped by expert.
// input: x=100x64
// input: scores=100x8
!flat = tensor<?xi32>
func.func @main(%x: tensor<?x64xbf16> {opf.dims = ["tokens", ""]}, %scores: tensor<?x8xf32> {opf.dims = ["tokens", ""]})
    -> (tensor<?x2xf32>, tensor<9xi32>, !flat, tensor<?x64xbf16>) {
  %best, %experts = opf.topk %scores {k = 2} : (tensor<?x8xf32>) -> (tensor<?x2xf32>, tensor<?x2xi32>)
  %gates = opf.softmax %best {axis = 1} : (tensor<?x2xf32>) -> tensor<?x2xf32>

  %choices = opf.reshape %experts : (tensor<?x2xi32>) -> !flat
  %each = opf.iota {axis = 0} : () -> tensor<8x1xi32>
  %chose = opf.compare %each, %choices {predicate = "eq"} : (tensor<8x1xi32>, !flat) -> tensor<8x?xi1>
  %ones = opf.cast %chose : (tensor<8x?xi1>) -> tensor<8x?xi32>
  %counts = opf.reduce %ones {kind = "sum", axes = [1]} : (tensor<8x?xi32>) -> tensor<8xi32>

  %zero = arith.constant dense<0> : tensor<1xi32>
  %ends = opf.cumsum %counts {axis = 0} : (tensor<8xi32>) -> tensor<8xi32>
  %offsets = opf.concat %zero, %ends {axis = 0} : (tensor<1xi32>, tensor<8xi32>) -> tensor<9xi32>

  // The sort is stable, so each expert gets its tokens in order.
  %grouped, %permutation = opf.sort %choices {axis = 0} : (!flat) -> (!flat, !flat)
  %two = arith.constant dense<2> : tensor<i32>
  %tokens = opf.div %permutation, %two : (!flat, tensor<i32>) -> !flat
  %rows = opf.take %x, %tokens {axis = 0} : (tensor<?x64xbf16>, !flat) -> tensor<?x64xbf16>
  return %gates, %offsets, %permutation, %rows : tensor<?x2xf32>, tensor<9xi32>, !flat, tensor<?x64xbf16>
}
