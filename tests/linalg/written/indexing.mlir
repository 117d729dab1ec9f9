!m = tensor<4x6xf32>
#id = affine_map<(i, j) -> (i, j)>
#rows = affine_map<(i, j) -> (i)>
#line = affine_map<(i) -> (i)>
func.func @main(%x: !m, %d: tensor<?x6xf32>, %at: tensor<2xi32>)
    -> (tensor<4xf32>, tensor<24xf32>, tensor<6x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<5x8xf32>, !m, tensor<2x3xf32>, tensor<?x3xf32>, tensor<4xf32>, tensor<2xf32>, tensor<?x?xf32>, tensor<?x6xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %e4 = tensor.empty() : tensor<4xf32>
  %diagonal = linalg.generic {indexing_maps = [affine_map<(i) -> (i, i + 2)>, #line], iterator_types = ["parallel"]} ins(%x : !m) outs(%e4 : tensor<4xf32>) {
  ^bb0(%in: f32, %out: f32):
    linalg.yield %in : f32
  } -> tensor<4xf32>
  %e24 = tensor.empty() : tensor<24xf32>
  %flat = linalg.generic {indexing_maps = [#line], iterator_types = ["parallel"]} outs(%e24 : tensor<24xf32>) {
  ^bb0(%out: f32):
    %i = linalg.index 0 : index
    %row = affine.apply affine_map<(i) -> (i mod 4)>(%i)
    %column = affine.apply affine_map<(i)[s] -> (i floordiv 4 + s)>(%i)[%c0]
    %0 = tensor.extract %x[%row, %column] : !m
    linalg.yield %0 : f32
  } -> tensor<24xf32>
  %e64 = tensor.empty() : tensor<6x4xf32>
  %turned = linalg.generic {indexing_maps = [#id, affine_map<(i, j) -> (j, i)>], iterator_types = ["parallel", "parallel"], doc = "a transposed result"} ins(%x : !m) outs(%e64 : tensor<6x4xf32>) {
  ^bb0(%in: f32, %out: f32):
    %j = linalg.index 1 : index
    %0 = arith.index_cast %j : index to i32
    %1 = arith.sitofp %0 : i32 to f32
    %2 = arith.mulf %in, %1 fastmath<contract> : f32
    linalg.yield %2 : f32
  } -> tensor<6x4xf32>
  %start = arith.constant dense<[9.0, -9.0, 0.0, -9.0]> : tensor<4xf32>
  %none = arith.constant dense<-1> : tensor<4xi32>
  %sums, %least, %where = linalg.generic {indexing_maps = [#id, #rows, #rows, #rows], iterator_types = ["parallel", "reduction"]}
      ins(%x : !m) outs(%start, %start, %none : tensor<4xf32>, tensor<4xf32>, tensor<4xi32>) {
  ^bb0(%in: f32, %sum: f32, %best: f32, %position: i32):
    %one = arith.constant 1.0 : f32
    %0 = arith.addf %sum, %in : f32
    %1 = arith.addf %one, %0 : f32
    %j = linalg.index 1 : index
    %index = arith.index_cast %j : index to i32
    %keeps = arith.cmpf ole, %best, %in : f32
    %3 = arith.select %keeps, %position, %index : i32
    %better = arith.cmpf olt, %in, %best : f32
    %4 = arith.select %better, %in, %best : f32
    linalg.yield %1, %4, %3 : f32, f32, i32
  } -> (tensor<4xf32>, tensor<4xf32>, tensor<4xi32>)
  %half = arith.constant 0.5 : f32
  %padded = tensor.pad %x nofold low[%c1, 2] high[0, 0] {
  ^bb0(%i: index, %j: index):
    tensor.yield %half : f32
  } : !m to tensor<?x8xf32>
  %known = tensor.cast %padded : tensor<?x8xf32> to tensor<5x8xf32>
  %first = tensor.extract %at[%c0] : tensor<2xi32>
  %mask = arith.constant 1 : i32
  %bit = arith.andi %first, %mask : i32
  %offset = arith.index_cast %bit : i32 to index
  %block = tensor.extract_slice %x[%offset, 1] [2, 3] [1, 2] : !m to tensor<2x3xf32>
  %negated = arith.negf %block : tensor<2x3xf32>
  %updated = tensor.insert_slice %negated into %x[2, 1] [2, 3] [1, 1] : tensor<2x3xf32> into !m
  %n = tensor.dim %d, %c0 : tensor<?x6xf32>
  %count = affine.min affine_map<()[n] -> (n - 1, 3)>()[%n]
  %tail = tensor.extract_slice %d[1, 3] [%count, 3] [1, 1] : tensor<?x6xf32> to tensor<?x3xf32>
  %poked = tensor.insert %half into %start[%c1] : tensor<4xf32>
  %corner = tensor.extract %x[%c1, %c1] : !m
  %pair = tensor.from_elements %corner, %half : tensor<2xf32>
  %c6 = arith.constant 6 : index
  %shape = tensor.from_elements %c6, %n : tensor<2xindex>
  %reshaped = tensor.reshape %d(%shape) : (tensor<?x6xf32>, tensor<2xindex>) -> tensor<?x?xf32>
  %reversed = linalg.generic {indexing_maps = [#id], iterator_types = ["parallel", "parallel"]} outs(%d : tensor<?x6xf32>) {
  ^bb0(%out: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %last = arith.subi %n, %c1 : index
    %row = arith.subi %last, %i : index
    %0 = tensor.extract %d[%row, %j] : tensor<?x6xf32>
    linalg.yield %0 : f32
  } -> tensor<?x6xf32>
  return %diagonal, %flat, %turned, %sums, %least, %where, %known, %updated, %block, %tail, %poked, %pair, %reshaped, %reversed
    : tensor<4xf32>, tensor<24xf32>, tensor<6x4xf32>, tensor<4xf32>, tensor<4xf32>, tensor<4xi32>, tensor<5x8xf32>, !m, tensor<2x3xf32>, tensor<?x3xf32>, tensor<4xf32>, tensor<2xf32>, tensor<?x?xf32>, tensor<?x6xf32>
}
