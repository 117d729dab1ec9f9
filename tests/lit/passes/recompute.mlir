// RUN: opfuse-opt %s -p fuse-elementwise,dce --check-each | filecheck %s

!t = tensor<4x6xf32>
!turned = tensor<6x4xf32>

// The map writes the transposed result itself, so no copy follows it.
// CHECK-LABEL: @transposed_result
// CHECK:       opf.transpose %x
// CHECK:       %[[OUT:.*]] = kernel.map
// CHECK:       return %[[OUT]]
func.func @transposed_result(%x: !t, %bias: tensor<6xf32>) -> !turned {
  %0 = opf.add %x, %bias : (!t, tensor<6xf32>) -> !t
  %1 = opf.transpose %0 {perm = [1, 0]} : (!t) -> !turned
  return %1 : !turned
}

// Only the slice is computed, and the concat's coordinates follow it.
// CHECK-LABEL: @sliced_concat
// CHECK-NEXT:  arith.constant
// CHECK-NOT:   opf.slice
// CHECK:       kernel.map {{.*}} -> tensor<4x4xf32>
// CHECK-NOT:   kernel.map
func.func @sliced_concat(%x: !t, %y: !t) -> tensor<4x4xf32> {
  %0 = opf.concat %x, %y {axis = 1} : (!t, !t) -> tensor<4x12xf32>
  %1 = opf.slice %0 {axis = 1, start = -2, step = -3} : (tensor<4x12xf32>) -> tensor<4x4xf32>
  %2 = opf.exp %1 : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return %2 : tensor<4x4xf32>
}

// Not moved: the whole result is stored anyway.
// CHECK-LABEL: @also_returned
// CHECK-NEXT:  kernel.map
// CHECK:       opf.transpose
func.func @also_returned(%x: !t) -> (!t, !turned) {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.transpose %0 {perm = [1, 0]} : (!t) -> !turned
  return %0, %1 : !t, !turned
}

// Not moved: the sort reads the transpose as strides.
// CHECK-LABEL: @read_as_strides
// CHECK-NEXT:  kernel.map
// CHECK:       opf.transpose
func.func @read_as_strides(%x: !t) -> !turned {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.transpose %0 {perm = [1, 0]} : (!t) -> !turned
  %2, %3 = kernel.sort %1 {axis = 0, k = 6} : (!turned) -> (!turned, tensor<6x4xi32>)
  return %2 : !turned
}

// CHECK-LABEL: @broadcast_positions
// CHECK:       kernel.map
// CHECK:         kernel.index {axis = 1 : i64}
// CHECK-NOT:   kernel.map
func.func @broadcast_positions(%x: tensor<?x6xi32>) -> tensor<?x6xi32> {
  %0 = opf.iota {axis = 0} : () -> tensor<6xi32>
  %1 = opf.add %x, %0 : (tensor<?x6xi32>, tensor<6xi32>) -> tensor<?x6xi32>
  return %1 : tensor<?x6xi32>
}

// CHECK-LABEL: @weight_of_a_norm
// CHECK-NEXT:  kernel.reduce
// CHECK-NOT:   kernel.map
func.func @weight_of_a_norm(%x: !t, %weight: tensor<6xbf16>) -> !t {
  %0 = opf.cast %weight : (tensor<6xbf16>) -> tensor<6xf32>
  %1 = opf.rms_norm %x, %0 {eps = 0.5} : (!t, tensor<6xf32>) -> !t
  return %1 : !t
}

// Not repeated: there may be many rows, and each would pay for the sines. In a small tensor, a launch costs more.
// CHECK-LABEL: @costly
// CHECK-COUNT-2: kernel.map
// CHECK-LABEL: @costly_but_small
// CHECK:       kernel.map
// CHECK-NOT:   kernel.map
func.func @costly(%x: tensor<?x6xf32>, %angle: tensor<6xf32>) -> tensor<?x6xf32> {
  %0 = opf.sin %angle : (tensor<6xf32>) -> tensor<6xf32>
  %1 = opf.sin %0 : (tensor<6xf32>) -> tensor<6xf32>
  %2 = opf.mul %x, %1 : (tensor<?x6xf32>, tensor<6xf32>) -> tensor<?x6xf32>
  return %2 : tensor<?x6xf32>
}
func.func @costly_but_small(%x: !t, %angle: tensor<6xf32>) -> !t {
  %0 = opf.sin %angle : (tensor<6xf32>) -> tensor<6xf32>
  %1 = opf.sin %0 : (tensor<6xf32>) -> tensor<6xf32>
  %2 = opf.mul %x, %1 : (!t, tensor<6xf32>) -> !t
  return %2 : !t
}

// As in a triangular mask: a reshape that only adds an axis does not keep the kernels apart.
// CHECK-LABEL: @column_of_positions
// CHECK:       kernel.map
// CHECK:         kernel.index {axis = 0 : i64}
// CHECK-NOT:   kernel.map
func.func @column_of_positions(%x: tensor<4x6xi32>) -> tensor<4x6xi32> {
  %0 = opf.iota {axis = 0} : () -> tensor<4xi32>
  %1 = opf.reshape %0 : (tensor<4xi32>) -> tensor<4x1xi32>
  %2 = opf.add %x, %1 : (tensor<4x6xi32>, tensor<4x1xi32>) -> tensor<4x6xi32>
  return %2 : tensor<4x6xi32>
}

// Both chunks are computed by the kernel that multiplies them.
// CHECK-LABEL: @gate
// CHECK:       kernel.map
// CHECK-COUNT-2: opf.exp
// CHECK-NOT:   kernel.map
func.func @gate(%x: !t) -> tensor<4x3xf32> {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.slice %0 {axis = 1, stop = 3} : (!t) -> tensor<4x3xf32>
  %2 = opf.slice %0 {axis = 1, start = 3} : (!t) -> tensor<4x3xf32>
  %3 = opf.mul %1, %2 : (tensor<4x3xf32>, tensor<4x3xf32>) -> tensor<4x3xf32>
  return %3 : tensor<4x3xf32>
}

// Not moved: the slices overlap, so work would be repeated.
// CHECK-LABEL: @neighbours
// CHECK-COUNT-2: kernel.map
func.func @neighbours(%x: !t) -> tensor<4x5xf32> {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.slice %0 {axis = 1, stop = 5} : (!t) -> tensor<4x5xf32>
  %2 = opf.slice %0 {axis = 1, start = 1} : (!t) -> tensor<4x5xf32>
  %3 = opf.mul %1, %2 : (tensor<4x5xf32>, tensor<4x5xf32>) -> tensor<4x5xf32>
  return %3 : tensor<4x5xf32>
}

// The first map runs before the broadcast is flattened, which saves a copy. A flattened argument needs none.
// CHECK-LABEL: @repeated
// CHECK:       kernel.map {{.*}} -> tensor<2x4x6xf32>
// CHECK:       kernel.map {{.*}} -> tensor<24xf32>
func.func @repeated(%x: !t) -> (tensor<8x6xf32>, tensor<24xf32>) {
  %0 = opf.broadcast %x : (!t) -> tensor<2x4x6xf32>
  %1 = opf.reshape %0 : (tensor<2x4x6xf32>) -> tensor<8x6xf32>
  %2 = opf.exp %1 : (tensor<8x6xf32>) -> tensor<8x6xf32>
  %3 = opf.reshape %x : (!t) -> tensor<24xf32>
  %4 = opf.neg %3 : (tensor<24xf32>) -> tensor<24xf32>
  return %2, %4 : tensor<8x6xf32>, tensor<24xf32>
}

// A cast is computed at both gathers, and their positions at each point. An exponential of any number of rows is stored.
// CHECK-LABEL: @neighbouring_gathers
// CHECK:       kernel.map
// CHECK-COUNT-2: kernel.load
// CHECK-NOT:   kernel.map
// CHECK-LABEL: @costly_gathers
// CHECK-COUNT-2: kernel.map
func.func @neighbouring_gathers(%x: tensor<4x6xf16>) -> tensor<4x9xf32> {
  %half = arith.constant dense<0.5> : tensor<f32>
  %one = arith.constant dense<1> : tensor<i64>
  %0 = opf.iota {axis = 0} : () -> tensor<9xf32>
  %1 = opf.mul %0, %half : (tensor<9xf32>, tensor<f32>) -> tensor<9xf32>
  %left = opf.cast %1 : (tensor<9xf32>) -> tensor<9xi64>
  %right = opf.add %left, %one : (tensor<9xi64>, tensor<i64>) -> tensor<9xi64>
  %2 = opf.cast %x : (tensor<4x6xf16>) -> !t
  %3 = opf.take %2, %left {axis = 1} : (!t, tensor<9xi64>) -> tensor<4x9xf32>
  %4 = opf.take %2, %right {axis = 1} : (!t, tensor<9xi64>) -> tensor<4x9xf32>
  %5 = opf.add %3, %4 : (tensor<4x9xf32>, tensor<4x9xf32>) -> tensor<4x9xf32>
  return %5 : tensor<4x9xf32>
}
func.func @costly_gathers(%x: tensor<?x6xf32>, %left: tensor<9xi64>, %right: tensor<9xi64>) -> tensor<?x9xf32> {
  %0 = opf.exp %x : (tensor<?x6xf32>) -> tensor<?x6xf32>
  %1 = opf.take %0, %left {axis = 1} : (tensor<?x6xf32>, tensor<9xi64>) -> tensor<?x9xf32>
  %2 = opf.take %0, %right {axis = 1} : (tensor<?x6xf32>, tensor<9xi64>) -> tensor<?x9xf32>
  %3 = opf.add %1, %2 : (tensor<?x9xf32>, tensor<?x9xf32>) -> tensor<?x9xf32>
  return %3 : tensor<?x9xf32>
}

// In a small tensor a launch costs more than the repeated work.
// CHECK-LABEL: @few_costly_gathers
// CHECK:       kernel.map
// CHECK-COUNT-2: opf.exp
// CHECK-NOT:   kernel.map
func.func @few_costly_gathers(%x: !t, %left: tensor<9xi64>, %right: tensor<9xi64>) -> tensor<4x9xf32> {
  %0 = opf.exp %x : (!t) -> !t
  %1 = opf.take %0, %left {axis = 1} : (!t, tensor<9xi64>) -> tensor<4x9xf32>
  %2 = opf.take %0, %right {axis = 1} : (!t, tensor<9xi64>) -> tensor<4x9xf32>
  %3 = opf.add %1, %2 : (tensor<4x9xf32>, tensor<4x9xf32>) -> tensor<4x9xf32>
  return %3 : tensor<4x9xf32>
}

// A slice or a concat of a `repeat` gathers from the original. Axes that are merely broadcast stay a view.
// CHECK-LABEL: @read_repeats
// CHECK:       kernel.map {{.*}} -> tensor<4x17xf32>
// CHECK:       opf.rem
// CHECK:       kernel.map {{.*}} -> tensor<16x6xf32>
// CHECK:       opf.div
// CHECK-NOT:   kernel.map
// CHECK:       opf.slice {{.*}} -> tensor<5x4x6xf32>
func.func @read_repeats(%x: tensor<4x1x6xf32>, %y: !t) -> (tensor<4x17xf32>, tensor<16x6xf32>, tensor<5x4x6xf32>) {
  %0 = opf.broadcast %x : (tensor<4x1x6xf32>) -> tensor<4x3x6xf32>
  %1 = opf.reshape %0 : (tensor<4x3x6xf32>) -> tensor<4x18xf32>
  %2 = opf.slice %1 {axis = 1, start = 1} : (tensor<4x18xf32>) -> tensor<4x17xf32>
  %3 = opf.broadcast %x : (tensor<4x1x6xf32>) -> tensor<4x3x6xf32>
  %4 = opf.reshape %3 : (tensor<4x3x6xf32>) -> tensor<12x6xf32>
  %5 = opf.concat %4, %y {axis = 0} : (tensor<12x6xf32>, !t) -> tensor<16x6xf32>
  %6 = opf.broadcast %y : (!t) -> tensor<2x3x4x6xf32>
  %7 = opf.reshape %6 : (tensor<2x3x4x6xf32>) -> tensor<6x4x6xf32>
  %8 = opf.slice %7 {axis = 0, start = 1} : (tensor<6x4x6xf32>) -> tensor<5x4x6xf32>
  return %2, %5, %8 : tensor<4x17xf32>, tensor<16x6xf32>, tensor<5x4x6xf32>
}

// Positions that are too many for a table are computed by their gathers, through a reshape too.
// CHECK-LABEL: @long_interpolation
// CHECK:       kernel.map {{.*}} -> tensor<5000x2xf32>
// CHECK-NOT:   kernel.map
func.func @long_interpolation(%x: tensor<2501x2xf32>) -> tensor<5000x2xf32> {
  %half = arith.constant dense<0.5> : tensor<f32>
  %one = arith.constant dense<1> : tensor<i64>
  %0 = opf.iota {axis = 0} : () -> tensor<5000x1xf32>
  %1 = opf.mul %0, %half : (tensor<5000x1xf32>, tensor<f32>) -> tensor<5000x1xf32>
  %2 = opf.cast %1 : (tensor<5000x1xf32>) -> tensor<5000x1xi64>
  %3 = opf.add %2, %one : (tensor<5000x1xi64>, tensor<i64>) -> tensor<5000x1xi64>
  %above = opf.reshape %2 : (tensor<5000x1xi64>) -> tensor<5000xi64>
  %below = opf.reshape %3 : (tensor<5000x1xi64>) -> tensor<5000xi64>
  %4 = opf.take %x, %above {axis = 0} : (tensor<2501x2xf32>, tensor<5000xi64>) -> tensor<5000x2xf32>
  %5 = opf.take %x, %below {axis = 0} : (tensor<2501x2xf32>, tensor<5000xi64>) -> tensor<5000x2xf32>
  %6 = opf.sub %4, %5 : (tensor<5000x2xf32>, tensor<5000x2xf32>) -> tensor<5000x2xf32>
  return %6 : tensor<5000x2xf32>
}

// Windows of three gathered elements are unrolled, with their weights.
// CHECK-LABEL: @short_windows
// CHECK-NOT:   kernel.reduce
// CHECK:       kernel.map
// CHECK-NOT:   kernel.fold
// CHECK:       return
func.func @short_windows(%x: tensor<4x6xbf16>, %taps: tensor<5x3xi32>, %w: tensor<3xbf16>) -> tensor<4x5xbf16> {
  %0 = opf.take %x, %taps {axis = 1} : (tensor<4x6xbf16>, tensor<5x3xi32>) -> tensor<4x5x3xbf16>
  %1 = opf.mul %0, %w : (tensor<4x5x3xbf16>, tensor<3xbf16>) -> tensor<4x5x3xbf16>
  %2 = opf.reduce %1 {kind = "sum", axes = [2]} : (tensor<4x5x3xbf16>) -> tensor<4x5xbf16>
  return %2 : tensor<4x5xbf16>
}

// Not unrolled: a long window, and a gather of whole rows that only the call knows.
// CHECK-LABEL: @other_windows
// CHECK-COUNT-2: kernel.reduce
func.func @other_windows(%x: !t, %long: tensor<5x33xi32>, %rows: tensor<5x3xi32>) -> (tensor<4x5xf32>, tensor<5x6xf32>) {
  %0 = opf.take %x, %long {axis = 1} : (!t, tensor<5x33xi32>) -> tensor<4x5x33xf32>
  %1 = opf.reduce %0 {kind = "max", axes = [2]} : (tensor<4x5x33xf32>) -> tensor<4x5xf32>
  %2 = opf.take %x, %rows {axis = 0} : (!t, tensor<5x3xi32>) -> tensor<5x3x6xf32>
  %3 = opf.reduce %2 {kind = "max", axes = [1]} : (tensor<5x3x6xf32>) -> tensor<5x6xf32>
  return %1, %3 : tensor<4x5xf32>, tensor<5x6xf32>
}

// A reduction runs in the order in which its result is read, and only on the rows that are.
// CHECK-LABEL: @viewed_sum
// CHECK:       opf.transpose %x
// CHECK:       kernel.reduce {{.*}} {axes = [1 : i64]} : (tensor<3x60x4xf32>)
// CHECK-NOT:   opf.transpose
func.func @viewed_sum(%x: tensor<4x60x6xf32>) -> tensor<3x4xf32> {
  %0 = opf.reduce %x {kind = "sum", axes = [1]} : (tensor<4x60x6xf32>) -> !t
  %1 = opf.transpose %0 {perm = [1, 0]} : (!t) -> !turned
  %2 = opf.slice %1 {axis = 0, step = 2} : (!turned) -> tensor<3x4xf32>
  return %2 : tensor<3x4xf32>
}

// CHECK-LABEL: @transposed_softmax
// CHECK:       kernel.reduce {{.*}} {axes = [0 : i64]} : (tensor<60x4xf32>)
// CHECK-NOT:   opf.transpose
func.func @transposed_softmax(%x: tensor<4x60xf32>) -> tensor<60x4xf32> {
  %0 = opf.softmax %x {axis = 1} : (tensor<4x60xf32>) -> tensor<4x60xf32>
  %1 = opf.transpose %0 {perm = [1, 0]} : (tensor<4x60xf32>) -> tensor<60x4xf32>
  return %1 : tensor<60x4xf32>
}

// A broadcast that is returned is computed in full. One that a product reads stays a view.
// CHECK-LABEL: @returned_repeat
// CHECK:       kernel.map {{.*}} -> tensor<4x3x6xf32>
// CHECK:       kernel.map %y : (tensor<4x6xf32>) -> tensor<4x6xf32>
// CHECK:       opf.broadcast
func.func @returned_repeat(%x: !t, %y: !t, %z: tensor<3x6x6xf32>) -> (tensor<4x18xf32>, tensor<3x4x6xf32>) {
  %0 = opf.neg %x : (!t) -> !t
  %1 = opf.reshape %0 : (!t) -> tensor<4x1x6xf32>
  %2 = opf.broadcast %1 : (tensor<4x1x6xf32>) -> tensor<4x3x6xf32>
  %3 = opf.reshape %2 : (tensor<4x3x6xf32>) -> tensor<4x18xf32>
  %4 = opf.neg %y : (!t) -> !t
  %5 = opf.broadcast %4 : (!t) -> tensor<3x4x6xf32>
  %6 = opf.matmul %5, %z : (tensor<3x4x6xf32>, tensor<3x6x6xf32>) -> tensor<3x4x6xf32>
  return %3, %6 : tensor<4x18xf32>, tensor<3x4x6xf32>
}

// A sum of three channels joins the concat as a map. One of sixty stays a reduction.
// CHECK-LABEL: @short_rows
// CHECK-NOT:   kernel.reduce %x
// CHECK:       kernel.reduce %y
// CHECK-NOT:   kernel.reduce
func.func @short_rows(%x: tensor<4x3x6xf32>, %y: tensor<4x60x6xf32>) -> tensor<8x6xf32> {
  %0 = opf.reduce %x {kind = "sum", axes = [1]} : (tensor<4x3x6xf32>) -> !t
  %1 = opf.reduce %y {kind = "sum", axes = [1]} : (tensor<4x60x6xf32>) -> !t
  %2 = opf.concat %0, %1 {axis = 0} : (!t, !t) -> tensor<8x6xf32>
  return %2 : tensor<8x6xf32>
}

// CHECK-LABEL: @rows_of_one
// CHECK-NOT:   kernel.reduce
func.func @rows_of_one(%x: tensor<?x1xf16>) -> (tensor<?x1xf16>, tensor<?xi32>) {
  %0 = opf.softmax %x {axis = 1} : (tensor<?x1xf16>) -> tensor<?x1xf16>
  %1 = opf.reduce %x {kind = "argmax", axes = [1]} : (tensor<?x1xf16>) -> tensor<?xi32>
  return %0, %1 : tensor<?x1xf16>, tensor<?xi32>
}

// The search finds the bias of each flat position.
// CHECK-LABEL: @argmax_of_all
// CHECK-NOT:   kernel.map
// CHECK:       kernel.reduce
// CHECK:       opf.rem
// CHECK:       kernel.load
// CHECK-NOT:   kernel.map
func.func @argmax_of_all(%x: !t, %bias: tensor<6xf32>) -> tensor<i64> {
  %0 = opf.add %x, %bias : (!t, tensor<6xf32>) -> !t
  %1 = opf.reshape %0 : (!t) -> tensor<24xf32>
  %2 = opf.reduce %1 {kind = "argmax", axes = [0]} : (tensor<24xf32>) -> tensor<i64>
  return %2 : tensor<i64>
}

// That takes the sizes.
// CHECK-LABEL: @argmax_of_any_rows
// CHECK:       kernel.map
// CHECK:       kernel.reduce
func.func @argmax_of_any_rows(%x: tensor<?x6xf32>, %bias: tensor<6xf32>) -> tensor<i64> {
  %0 = opf.add %x, %bias : (tensor<?x6xf32>, tensor<6xf32>) -> tensor<?x6xf32>
  %1 = opf.reshape %0 : (tensor<?x6xf32>) -> tensor<?xf32>
  %2 = opf.reduce %1 {kind = "argmax", axes = [0]} : (tensor<?xf32>) -> tensor<i64>
  return %2 : tensor<i64>
}
