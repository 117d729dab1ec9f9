// Sizes that are known only at the call, arithmetic on them, a call, and a donated argument.
func.func private @double(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = opf.add %x, %x : (tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}

func.func @main(%x: tensor<?x4xf32> {opf.dims = ["tokens", ""]}, %scale: tensor<?x1xf32> {opf.dims = ["tokens", ""]},
    %n: index, %cache: tensor<8x4xf32> {opf.donate}, %slots: tensor<?xi32> {opf.dims = ["tokens"]},
    %nothing: tensor<0x4xf32>) -> (tensor<?x4xf32>, tensor<?xf32>, tensor<?x?xf32>, tensor<?x?x4xf32>, tensor<?xi64>,
    tensor<?x4xf32>, tensor<8x4xf32>, tensor<0x4xf32>) {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %tokens = tensor.dim %x, %c0 : tensor<?x4xf32>
  %sum = arith.addi %tokens, %n : index
  %difference = arith.subi %tokens, %n : index
  %product = arith.muli %tokens, %c2 : index
  %half = arith.floordivsi %sum, %c2 : index
  %least = arith.minsi %tokens, %n : index
  %most = arith.maxsi %difference, %half : index
  %scaled = opf.mul %x, %scale : (tensor<?x4xf32>, tensor<?x1xf32>) -> tensor<?x4xf32>
  %doubled = func.call @double(%scaled) : (tensor<?x4xf32>) -> tensor<?x4xf32>
  %flat = opf.reshape %x : (tensor<?x4xf32>) -> tensor<?xf32>
  %pairs = opf.reshape %x, %product, %c2 : (tensor<?x4xf32>, index, index) -> tensor<?x?xf32>
  %spread = opf.broadcast %x, %half, %tokens : (tensor<?x4xf32>, index, index) -> tensor<?x?x4xf32>
  %counted = opf.iota %sum {axis = 0} : (index) -> tensor<?xi64>
  %window = opf.slice %x, %least, %most {axis = 0} : (tensor<?x4xf32>, index, index) -> tensor<?x4xf32>
  %updated = opf.put %cache, %slots, %x {axis = 0}
    : (tensor<8x4xf32>, tensor<?xi32>, tensor<?x4xf32>) -> tensor<8x4xf32>
  %empty = opf.exp %nothing : (tensor<0x4xf32>) -> tensor<0x4xf32>
  return %doubled, %flat, %pairs, %spread, %counted, %window, %updated, %empty : tensor<?x4xf32>, tensor<?xf32>,
    tensor<?x?xf32>, tensor<?x?x4xf32>, tensor<?xi64>, tensor<?x4xf32>, tensor<8x4xf32>, tensor<0x4xf32>
}
