// RUN: opfuse-opt %s -p fuse-elementwise,dce --check-each | filecheck %s

!t = tensor<?x?xf32>
!rows = tensor<?x1xf32>
!flat = tensor<?xf32>

// CHECK-LABEL: @log_sum_exp
// CHECK-NEXT: %[[ROWS:.*]] = kernel.reduce %x {axes = [1 : i64]} : (tensor<?x?xf32>) -> tensor<?x1xf32>
// CHECK:        kernel.fold %{{.*}} {kind = "max"}
// CHECK:        kernel.fold %{{.*}} {kind = "sum"}
// CHECK:        opf.log
// CHECK:        kernel.yield
// CHECK-NEXT: }
// CHECK-NEXT: opf.reshape %[[ROWS]]
// CHECK-NEXT: return
func.func @log_sum_exp(%x: !t) -> !flat {
  %0 = opf.reduce %x {kind = "max", axes = [1], keepdims} : (!t) -> !rows
  %1 = opf.sub %x, %0 : (!t, !rows) -> !t
  %2 = opf.exp %1 : (!t) -> !t
  %3 = opf.reduce %2 {kind = "sum", axes = [1]} : (!t) -> !flat
  %4 = opf.log %3 : (!flat) -> !flat
  %5 = opf.reshape %0 : (!rows) -> !flat
  %6 = opf.add %4, %5 : (!flat, !flat) -> !flat
  return %6 : !flat
}

// CHECK-LABEL: @other_axes
// CHECK-COUNT-3: kernel.reduce
func.func @other_axes(%x: !t) -> (!flat, !flat) {
  %0 = opf.softmax %x {axis = 1} : (!t) -> !t
  %1 = opf.reduce %0 {kind = "sum", axes = [0]} : (!t) -> !flat
  %2 = opf.reduce %x {kind = "sum", axes = [0]} : (!t) -> !flat
  return %1, %2 : !flat, !flat
}

// Not merged: the rows of y need not be as long as those of x.
// CHECK-LABEL: @other_lengths
// CHECK-COUNT-2: kernel.reduce
func.func @other_lengths(%x: !t, %y: !t) -> !flat {
  %0 = opf.reduce %x {kind = "max", axes = [1], keepdims} : (!t) -> !rows
  %1 = opf.sub %y, %0 : (!t, !rows) -> !t
  %2 = opf.reduce %1 {kind = "sum", axes = [1]} : (!t) -> !flat
  return %2 : !flat
}

// CHECK-LABEL: @siblings
// CHECK-NEXT: kernel.reduce %x {axes = [1 : i64]} : (tensor<?x?xf32>) -> (tensor<?x1xi32>, tensor<?x1xf32>)
// CHECK-NOT: kernel.reduce
func.func @siblings(%x: !t) -> (!flat, tensor<?xi32>) {
  %0 = opf.reduce %x {kind = "max", axes = [1]} : (!t) -> !flat
  %1 = opf.reduce %x {kind = "argmax", axes = [1]} : (!t) -> tensor<?xi32>
  return %0, %1 : !flat, tensor<?xi32>
}

// Not merged: the second needs a scan of the first's result.
// CHECK-LABEL: @sibling_that_waits
// CHECK: kernel.reduce
// CHECK: opf.cumsum
// CHECK: kernel.reduce
func.func @sibling_that_waits(%x: !t) -> !flat {
  %0 = opf.reduce %x {kind = "max", axes = [1], keepdims} : (!t) -> !rows
  %1 = opf.cumsum %0 {axis = 0} : (!rows) -> !rows
  %2 = opf.mul %x, %1 : (!t, !rows) -> !t
  %3 = opf.reduce %2 {kind = "sum", axes = [1]} : (!t) -> !flat
  return %3 : !flat
}

// CHECK-LABEL: @centred_columns
// CHECK-NEXT: kernel.reduce %x {axes = [0 : i64]} : (tensor<?x?xf32>) -> tensor<?x?xf32>
// CHECK-NOT: kernel.map
func.func @centred_columns(%x: !t) -> !t {
  %0 = opf.reduce %x {kind = "min", axes = [0]} : (!t) -> !flat
  %1 = opf.sub %x, %0 : (!t, !flat) -> !t
  return %1 : !t
}

// Not merged: each row's sum is subtracted from a column.
// CHECK-LABEL: @rows_as_columns
// CHECK: kernel.reduce
// CHECK: kernel.map
func.func @rows_as_columns(%x: !t) -> !t {
  %0 = opf.reduce %x {kind = "sum", axes = [1]} : (!t) -> !flat
  %1 = opf.sub %x, %0 : (!t, !flat) -> !t
  return %1 : !t
}

// CHECK-LABEL: @after_merged_axes
// CHECK:      opf.reshape %scale : (tensor<6x1xf32>) -> tensor<1x2x3x1xf32>
// CHECK:      kernel.reduce
// CHECK:        opf.silu
// CHECK-NOT:  kernel.map
func.func @after_merged_axes(%x: tensor<?x2x3x5xf32>, %scale: tensor<6x1xf32>) -> tensor<?x6x5xf32> {
  %0 = opf.softmax %x {axis = 2} : (tensor<?x2x3x5xf32>) -> tensor<?x2x3x5xf32>
  %1 = opf.reshape %0 : (tensor<?x2x3x5xf32>) -> tensor<?x6x5xf32>
  %2 = opf.mul %1, %scale : (tensor<?x6x5xf32>, tensor<6x1xf32>) -> tensor<?x6x5xf32>
  %3 = opf.silu %2 : (tensor<?x6x5xf32>) -> tensor<?x6x5xf32>
  return %3 : tensor<?x6x5xf32>
}

// Not merged: the scale has no shape that broadcasts along rows of 12.
// CHECK-LABEL: @after_a_split_axis
// CHECK: kernel.reduce
// CHECK: kernel.map
func.func @after_a_split_axis(%x: tensor<4x12xf32>, %scale: tensor<3xf32>) -> tensor<4x4x3xf32> {
  %0 = opf.softmax %x {axis = 1} : (tensor<4x12xf32>) -> tensor<4x12xf32>
  %1 = opf.reshape %0 : (tensor<4x12xf32>) -> tensor<4x4x3xf32>
  %2 = opf.mul %1, %scale : (tensor<4x4x3xf32>, tensor<3xf32>) -> tensor<4x4x3xf32>
  return %2 : tensor<4x4x3xf32>
}

// The cast is repeated in every row. The exp would cost too much.
// CHECK-LABEL: @weights
// CHECK-NEXT: kernel.map %bias :
// CHECK-NOT:  kernel.map
// CHECK:      kernel.reduce
// CHECK:        opf.cast
func.func @weights(%x: !t, %weight: tensor<?xf16>, %bias: !flat) -> !t {
  %0 = opf.cast %weight : (tensor<?xf16>) -> !flat
  %1 = opf.exp %bias : (!flat) -> !flat
  %2 = opf.layer_norm %x, %0, %1 {eps = 0.5} : (!t, !flat, !flat) -> !t
  return %2 : !t
}

// Only each row's maximum and sum are stored, at the precision in which they were computed.
// CHECK-LABEL: @chosen_probabilities
// CHECK-NEXT: kernel.reduce %x {axes = [1 : i64]} : (tensor<?x?xf16>) -> (tensor<?x1xf32>, tensor<?x1xf32>)
// CHECK:      kernel.map
// CHECK:        opf.exp
// CHECK-NOT:  kernel.map
func.func @chosen_probabilities(%x: tensor<?x?xf16>, %at: tensor<?x1xi32>) -> tensor<?x1xf16> {
  %0 = opf.softmax %x {axis = 1} : (tensor<?x?xf16>) -> tensor<?x?xf16>
  %1 = opf.take_along %0, %at {axis = 1} : (tensor<?x?xf16>, tensor<?x1xi32>) -> tensor<?x1xf16>
  return %1 : tensor<?x1xf16>
}

// CHECK-LABEL: @permuted_probabilities
// CHECK-NEXT: kernel.reduce %x {axes = [1 : i64]} : (tensor<?x?xf32>) -> tensor<?x?xf32>
// CHECK:      kernel.map
// CHECK-NOT:    opf.exp
func.func @permuted_probabilities(%x: !t, %at: tensor<?x?xi32>) -> !t {
  %0 = opf.softmax %x {axis = 1} : (!t) -> !t
  %1 = opf.take_along %0, %at {axis = 1} : (!t, tensor<?x?xi32>) -> !t
  return %1 : !t
}

// CHECK-LABEL: @bias_before_groups
// CHECK-NOT:  kernel.map
// CHECK:      kernel.reduce {{.*}} : (tensor<?x2x3x5xf32>, tensor<1x2x3x1xf32>)
func.func @bias_before_groups(%x: tensor<?x6x5xf32>, %bias: tensor<6x1xf32>) -> tensor<?x2xf32> {
  %0 = opf.add %x, %bias : (tensor<?x6x5xf32>, tensor<6x1xf32>) -> tensor<?x6x5xf32>
  %1 = opf.reshape %0 : (tensor<?x6x5xf32>) -> tensor<?x2x3x5xf32>
  %2 = opf.reduce %1 {kind = "sum", axes = [2, 3]} : (tensor<?x2x3x5xf32>) -> tensor<?x2xf32>
  return %2 : tensor<?x2xf32>
}

// A position counts along one axis, so an argmax stays after the reshape.
// CHECK-LABEL: @flattened
// CHECK-DAG: kernel.reduce %x {axes = [1 : i64, 2 : i64]}
// CHECK-DAG: kernel.reduce %{{[0-9]+}} {axes = [1 : i64]}
func.func @flattened(%x: tensor<?x6x5xf32>, %y: tensor<?x6x5xf32>) -> (tensor<?x30xf32>, tensor<?xi32>) {
  %0 = opf.reshape %x : (tensor<?x6x5xf32>) -> tensor<?x30xf32>
  %1 = opf.softmax %0 {axis = 1} : (tensor<?x30xf32>) -> tensor<?x30xf32>
  %2 = opf.reshape %y : (tensor<?x6x5xf32>) -> tensor<?x30xf32>
  %3 = opf.reduce %2 {kind = "argmax", axes = [1]} : (tensor<?x30xf32>) -> tensor<?xi32>
  return %1, %3 : tensor<?x30xf32>, tensor<?xi32>
}

// A softmax reads gathered rows again for each fold. Single gathered elements are stored first.
// CHECK-LABEL: @gathers_before_a_softmax
// CHECK-NOT:   kernel.map
// CHECK:       kernel.reduce %ids, %x
// CHECK:       kernel.map
// CHECK:       kernel.reduce
func.func @gathers_before_a_softmax(%x: tensor<?x?xf32>, %ids: tensor<?xi32>) -> (tensor<?x?xf32>, tensor<?x?xf32>) {
  %0 = opf.take %x, %ids {axis = 0} : (tensor<?x?xf32>, tensor<?xi32>) -> tensor<?x?xf32>
  %1 = opf.softmax %0 {axis = 1} : (tensor<?x?xf32>) -> tensor<?x?xf32>
  %2 = opf.take %x, %ids {axis = 1} : (tensor<?x?xf32>, tensor<?xi32>) -> tensor<?x?xf32>
  %3 = opf.softmax %2 {axis = 1} : (tensor<?x?xf32>) -> tensor<?x?xf32>
  return %1, %3 : tensor<?x?xf32>, tensor<?x?xf32>
}

// One element of each row is computed after the folds. Two would need the whole row's work, so they stay a view.
// CHECK-LABEL: @one_of_each_row
// CHECK:       kernel.reduce {{.*}} -> tensor<4x1xf32>
// CHECK:       kernel.reduce %y {{.*}} -> tensor<4x60xf32>
func.func @one_of_each_row(%x: tensor<4x60xf32>, %y: tensor<4x60xf32>) -> (tensor<4x1xf32>, tensor<4x2xf32>) {
  %0 = opf.softmax %x {axis = 1} : (tensor<4x60xf32>) -> tensor<4x60xf32>
  %1 = opf.slice %0 {axis = 1, start = -1} : (tensor<4x60xf32>) -> tensor<4x1xf32>
  %2 = opf.softmax %y {axis = 1} : (tensor<4x60xf32>) -> tensor<4x60xf32>
  %3 = opf.slice %2 {axis = 1, start = -2} : (tensor<4x60xf32>) -> tensor<4x2xf32>
  return %1, %3 : tensor<4x1xf32>, tensor<4x2xf32>
}

// CHECK-LABEL: @coordinates_after_a_sum
// CHECK-NOT:   kernel.map
// CHECK:       kernel.index {axis = 2 : i64}
// CHECK-NOT:   kernel.map
func.func @coordinates_after_a_sum(%x: tensor<4x60x5xi32>) -> tensor<4x5xi32> {
  %0 = opf.reduce %x {kind = "sum", axes = [1]} : (tensor<4x60x5xi32>) -> tensor<4x5xi32>
  %1 = opf.iota {axis = 1} : () -> tensor<4x5xi32>
  %2 = opf.add %0, %1 : (tensor<4x5xi32>, tensor<4x5xi32>) -> tensor<4x5xi32>
  return %2 : tensor<4x5xi32>
}

// CHECK-LABEL: @updated_column
// CHECK-NOT:   kernel.map
// CHECK:       kernel.reduce
// CHECK-NOT:   kernel.map
func.func @updated_column(%x: tensor<4x60xf32>, %column: tensor<4x1xf32>) -> tensor<4x60xf32> {
  %first = opf.iota {axis = 0} : () -> tensor<1xi64>
  %0 = opf.softmax %x {axis = 1} : (tensor<4x60xf32>) -> tensor<4x60xf32>
  %1 = opf.put %0, %first, %column {axis = 1} : (tensor<4x60xf32>, tensor<1xi64>, tensor<4x1xf32>) -> tensor<4x60xf32>
  return %1 : tensor<4x60xf32>
}

// A flip of the rows is computed after their folds, from the flipped input.
// CHECK-LABEL: @flipped_rows
// CHECK:       %[[FLIPPED:.*]] = opf.slice %x
// CHECK:       %[[OUT:.*]] = kernel.reduce %x, %[[FLIPPED]]
// CHECK:       return %[[OUT]]
func.func @flipped_rows(%x: tensor<4x60xf32>) -> tensor<4x60xf32> {
  %0 = opf.softmax %x {axis = 1} : (tensor<4x60xf32>) -> tensor<4x60xf32>
  %1 = opf.slice %0 {axis = 1, step = -1} : (tensor<4x60xf32>) -> tensor<4x60xf32>
  return %1 : tensor<4x60xf32>
}
