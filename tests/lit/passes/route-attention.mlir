// RUN: opfuse-opt %s -p route-attention --check-each | filecheck %s

!t = tensor<2x4x8x8xf16>
!s = tensor<f16>

// CHECK-LABEL: @op
// CHECK-NEXT: kernel.attention %q, %q, %q {causal = "top_left", layout = "dense"}
func.func @op(%q: !t) -> (!t, tensor<2x4x8xf32>) {
  %0, %lse = opf.attention %q, %q, %q {causal = "top_left"} : (!t, !t, !t) -> (!t, tensor<2x4x8xf32>)
  return %0, %lse : !t, tensor<2x4x8xf32>
}

// CHECK-LABEL: @scaled_and_masked
// CHECK: kernel.attention %{{.*}}, %mask {scale = 2.500000e-01 : f64, layout = "dense"}
// CHECK-NOT: opf.matmul
func.func @scaled_and_masked(%q: !t, %keys: !t, %v: !t, %mask: tensor<8x8xf16>) -> !t {
  %four = arith.constant dense<4.0> : !s
  %0 = opf.matmul %q, %keys : (!t, !t) -> !t
  %1 = opf.div %0, %four : (!t, !s) -> !t
  %2 = opf.add %mask, %1 : (tensor<8x8xf16>, !t) -> !t
  %3 = opf.softmax %2 {axis = 3} : (!t) -> !t
  %4 = opf.matmul %3, %v : (!t, !t) -> !t
  return %4 : !t
}

// CHECK-LABEL: @heads_folded_and_no_scale
// CHECK: kernel.attention {{.*}} {scale = 1.000000e+00 : f64, layout = "dense"}
func.func @heads_folded_and_no_scale(%q: tensor<?x?x8xf32>, %keys: tensor<?x8x5xf32>, %v: tensor<?x5x3xf32>) -> tensor<?x?x3xf32> {
  %0 = opf.matmul %q, %keys : (tensor<?x?x8xf32>, tensor<?x8x5xf32>) -> tensor<?x?x5xf32>
  %1 = opf.softmax %0 {axis = -1} : (tensor<?x?x5xf32>) -> tensor<?x?x5xf32>
  %2 = opf.matmul %1, %v : (tensor<?x?x5xf32>, tensor<?x5x3xf32>) -> tensor<?x?x3xf32>
  return %2 : tensor<?x?x3xf32>
}

// CHECK-LABEL: @not_over_the_keys
// CHECK-NOT: kernel.attention
func.func @not_over_the_keys(%q: !t) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = 2} : (!t) -> !t
  %2 = opf.matmul %1, %q : (!t, !t) -> !t
  return %2 : !t
}

// CHECK-LABEL: @weights_are_wanted
// CHECK-NOT: kernel.attention
func.func @weights_are_wanted(%q: !t) -> (!t, !t) {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.matmul %1, %q : (!t, !t) -> !t
  return %2, %1 : !t, !t
}

// CHECK-LABEL: @scale_differs_by_key
// CHECK: score(%score: f32, %scale_1: f16)
func.func @scale_differs_by_key(%q: !t, %scale: tensor<8xf16>) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.mul %0, %scale : (!t, tensor<8xf16>) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @capped
// CHECK: kernel.attention {{.*}}softcap = 2.000000e+00
func.func @capped(%q: !t) -> !t {
  %cap = arith.constant dense<2.0> : !s
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.div %0, %cap : (!t, !s) -> !t
  %2 = opf.tanh %1 : (!t) -> !t
  %3 = opf.mul %2, %cap : (!t, !s) -> !t
  %4 = opf.softmax %3 {axis = -1} : (!t) -> !t
  %5 = opf.matmul %4, %q : (!t, !t) -> !t
  return %5 : !t
}

// CHECK-LABEL: @scale_is_an_argument
// CHECK-NOT: opf.mul
// CHECK: kernel.attention {{.*}}, %scale {scale = 1.0
// CHECK: opf.mul %score
func.func @scale_is_an_argument(%q: !t, %scale: !s) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.mul %0, %scale : (!t, !s) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @weights_on_the_right
// CHECK-NOT: kernel.attention
func.func @weights_on_the_right(%q: !t) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.matmul %q, %1 : (!t, !t) -> !t
  return %2 : !t
}

// CHECK-LABEL: @scale_on_the_operands_and_casts_around_the_softmax
// CHECK-NOT: opf.mul
// CHECK: kernel.attention {{.*}} {scale = 1.250000e-01 : f64, layout = "dense"}
func.func @scale_on_the_operands_and_casts_around_the_softmax(%q: !t, %k: !t) -> !t {
  %half = arith.constant dense<0.5> : !s
  %four = arith.constant dense<4.0> : !s
  %0 = opf.mul %half, %q : (!s, !t) -> !t
  %1 = opf.div %k, %four : (!t, !s) -> !t
  %2 = opf.transpose %1 {perm = [0, 1, 3, 2]} : (!t) -> !t
  %3 = opf.matmul %0, %2 : (!t, !t) -> !t
  %4 = opf.cast %3 : (!t) -> tensor<2x4x8x8xf32>
  %5 = opf.softmax %4 {axis = -1} : (tensor<2x4x8x8xf32>) -> tensor<2x4x8x8xf32>
  %6 = opf.cast %5 : (tensor<2x4x8x8xf32>) -> !t
  %7 = opf.matmul %6, %k : (!t, !t) -> !t
  return %7 : !t
}

// Some row of this mask hides every key, and its NaN becomes zeros.
// CHECK-LABEL: @mask_by_select
// CHECK: kernel.attention %{{.*}}, %hidden {scale = 1.000000e+00 : f64, layout = "dense"}
// CHECK-NEXT: mask(%hidden_1: i1) {
// CHECK-NEXT: opf.not %hidden_1
func.func @mask_by_select(%q: !t, %hidden: tensor<2x4x8x1xi1>) -> !t {
  %fill = arith.constant dense<0xFC00> : !s
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %hidden, %fill, %0 : (tensor<2x4x8x1xi1>, !s, !t) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @causal_from_iota
// CHECK-NOT: opf.iota
// CHECK: kernel.attention %{{[0-9]+, %[0-9]+, %[0-9]+}} {{.*}}fill = -1.000000e+04 : f64, causal = "top_left"}
func.func @causal_from_iota(%q: !t) -> !t {
  %fill = arith.constant dense<-1.0e4> : !s
  %keys = opf.iota {axis = 0} : () -> tensor<8xi32>
  %queries = opf.reshape %keys : (tensor<8xi32>) -> tensor<8x1xi32>
  %later = opf.compare %keys, %queries {predicate = "gt"} : (tensor<8xi32>, tensor<8x1xi32>) -> tensor<8x8xi1>
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %later, %fill, %0 : (tensor<8x8xi1>, !s, !t) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// A large enough score outweighs a finite bias, so that one stays in the score.
// CHECK-LABEL: @causal_added
// CHECK: kernel.attention {{.*}}causal = "top_left"
// CHECK: kernel.attention %x, %x, %x {layout = "dense"}
// CHECK-NEXT: score(
func.func @causal_added(%q: !t) -> (!t, tensor<2x8x4x8xf16>) {
  %zero = arith.constant dense<0.0> : !s
  %low = arith.constant dense<-6.0e4> : !s
  %fill = arith.constant dense<0xFC00> : !s
  %queries = opf.iota {axis = 0} : () -> tensor<8x8xi64>
  %keys = opf.iota {axis = 1} : () -> tensor<8x8xi64>
  %seen = opf.compare %queries, %keys {predicate = "ge"} : (tensor<8x8xi64>, tensor<8x8xi64>) -> tensor<8x8xi1>
  %mask = opf.select %seen, %zero, %fill : (tensor<8x8xi1>, !s, !s) -> tensor<8x8xf16>
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.add %0, %mask : (!t, tensor<8x8xf16>) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  %finite = opf.select %seen, %zero, %low : (tensor<8x8xi1>, !s, !s) -> tensor<8x8xf16>
  %x = opf.transpose %q {perm = [0, 2, 1, 3]} : (!t) -> tensor<2x8x4x8xf16>
  %4 = opf.attention %x, %x, %x, %finite : (tensor<2x8x4x8xf16>, tensor<2x8x4x8xf16>, tensor<2x8x4x8xf16>, tensor<8x8xf16>) -> tensor<2x8x4x8xf16>
  return %3, %4 : !t, tensor<2x8x4x8xf16>
}

// CHECK-LABEL: @ops_keep_their_order
// CHECK: kernel.attention {{.*}}, %hidden, %fill, %scale, %bias {
// CHECK: opf.select
// CHECK: opf.div
// CHECK: opf.add
func.func @ops_keep_their_order(%q: !t, %hidden: tensor<8xi1>, %fill: !s, %scale: !s, %bias: tensor<8x8xf16>) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %hidden, %fill, %0 : (tensor<8xi1>, !s, !t) -> !t
  %2 = opf.div %1, %scale : (!t, !s) -> !t
  %3 = opf.add %2, %bias : (!t, tensor<8x8xf16>) -> !t
  %4 = opf.softmax %3 {axis = -1} : (!t) -> !t
  %5 = opf.matmul %4, %q : (!t, !t) -> !t
  return %5 : !t
}

// CHECK-LABEL: @fill_differs_by_key
// CHECK: score(%score: f32, %hidden_1: i1, %fill_1: f16)
func.func @fill_differs_by_key(%q: !t, %hidden: tensor<8xi1>, %fill: tensor<8xf16>) -> !t {
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %hidden, %fill, %0 : (tensor<8xi1>, tensor<8xf16>, !t) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// One step off the diagonal, the first row keeps no key, and averages the fills.
// CHECK-LABEL: @strictly_earlier_keys
// CHECK: kernel.attention {{.*}} {scale = 1.000000e+00 : f64, layout = "dense", fill = -1.000000e+04 : f64}
// CHECK-NEXT: mask() {
func.func @strictly_earlier_keys(%q: !t) -> !t {
  %fill = arith.constant dense<-1.0e4> : !s
  %queries = opf.iota {axis = 0} : () -> tensor<8x8xi32>
  %keys = opf.iota {axis = 1} : () -> tensor<8x8xi32>
  %seen = opf.compare %queries, %keys {predicate = "gt"} : (tensor<8x8xi32>, tensor<8x8xi32>) -> tensor<8x8xi1>
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.select %seen, %0, %fill : (tensor<8x8xi1>, !t, !s) -> !t
  %2 = opf.softmax %1 {axis = -1} : (!t) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @repeated_heads
// CHECK: kernel.attention {{.*}} : (tensor<?x5x6x8xf32>, tensor<?x7x2x8xf32>, tensor<?x7x2x8xf32>)
func.func @repeated_heads(%q: tensor<?x6x5x8xf32>, %kv: tensor<?x2x1x7x8xf32>) -> tensor<?x6x5x8xf32> {
  %zero = arith.constant 0 : index
  %batch = tensor.dim %kv, %zero : tensor<?x2x1x7x8xf32>
  %0 = opf.broadcast %kv, %batch : (tensor<?x2x1x7x8xf32>, index) -> tensor<?x2x3x7x8xf32>
  %1 = opf.reshape %0 : (tensor<?x2x3x7x8xf32>) -> tensor<?x6x7x8xf32>
  %2 = opf.transpose %1 {perm = [0, 1, 3, 2]} : (tensor<?x6x7x8xf32>) -> tensor<?x6x8x7xf32>
  %3 = opf.matmul %q, %2 : (tensor<?x6x5x8xf32>, tensor<?x6x8x7xf32>) -> tensor<?x6x5x7xf32>
  %4 = opf.softmax %3 {axis = -1} : (tensor<?x6x5x7xf32>) -> tensor<?x6x5x7xf32>
  %5 = opf.matmul %4, %1 : (tensor<?x6x5x7xf32>, tensor<?x6x7x8xf32>) -> tensor<?x6x5x8xf32>
  return %5 : tensor<?x6x5x8xf32>
}

// Heads that cycle, 0 1 0 1 0 1, are not the groups that attention reads.
// CHECK-LABEL: @tiled_heads
// CHECK: kernel.attention {{.*}} : (tensor<1x5x6x8xf32>, tensor<1x7x6x8xf32>, tensor<1x7x6x8xf32>)
func.func @tiled_heads(%q: tensor<1x5x6x8xf32>, %kv: tensor<1x7x1x2x8xf32>) -> tensor<1x5x6x8xf32> {
  %0 = opf.broadcast %kv : (tensor<1x7x1x2x8xf32>) -> tensor<1x7x3x2x8xf32>
  %1 = opf.reshape %0 : (tensor<1x7x3x2x8xf32>) -> tensor<1x7x6x8xf32>
  %2 = opf.attention %q, %1, %1 : (tensor<1x5x6x8xf32>, tensor<1x7x6x8xf32>, tensor<1x7x6x8xf32>) -> tensor<1x5x6x8xf32>
  return %2 : tensor<1x5x6x8xf32>
}

// As torch's bmm has it. The names of the sizes show that the reshapes only fold heads into the batch.
!bh = tensor<?x4x?x8xf16>
!flat = tensor<?x?x8xf16>
// CHECK-LABEL: @heads_folded_into_the_batch
// CHECK: kernel.attention {{.*}} (tensor<?x?x4x8xf16>, tensor<?x?x4x8xf16>, tensor<?x?x4x8xf16>)
// CHECK-NOT: opf.matmul
func.func @heads_folded_into_the_batch(%q: !bh {opf.dims = ["b", "", "s", ""]}, %k: !bh {opf.dims = ["b", "", "s", ""]}) -> !flat {
  %c0 = arith.constant 0 : index
  %c2 = arith.constant 2 : index
  %c4 = arith.constant 4 : index
  %b = tensor.dim %q, %c0 : !bh
  %s = tensor.dim %k, %c2 : !bh
  %n = arith.muli %b, %c4 : index
  %qs = opf.reshape %q, %n, %s : (!bh, index, index) -> !flat
  %ks = opf.reshape %k, %n, %s : (!bh, index, index) -> !flat
  %kt = opf.transpose %ks {perm = [0, 2, 1]} : (!flat) -> tensor<?x8x?xf16>
  %0 = opf.matmul %qs, %kt : (!flat, tensor<?x8x?xf16>) -> tensor<?x?x?xf16>
  %1 = opf.reshape %0, %b, %s, %s : (tensor<?x?x?xf16>, index, index, index) -> tensor<?x4x?x?xf16>
  %2 = opf.softmax %1 {axis = -1} : (tensor<?x4x?x?xf16>) -> tensor<?x4x?x?xf16>
  %3 = opf.reshape %2, %n, %s, %s : (tensor<?x4x?x?xf16>, index, index, index) -> tensor<?x?x?xf16>
  %4 = opf.matmul %3, %ks : (tensor<?x?x?xf16>, !flat) -> !flat
  return %4 : !flat
}

// CHECK-LABEL: @values_on_the_left
// CHECK: kernel.attention
// CHECK-NOT: opf.matmul
func.func @values_on_the_left(%q: !t, %keys: !t, %v: !t) -> !t {
  %0 = opf.matmul %q, %keys : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.transpose %1 {perm = [0, 1, 3, 2]} : (!t) -> !t
  %3 = opf.matmul %v, %2 : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @summed_over_the_queries
// CHECK-NOT: kernel.attention
func.func @summed_over_the_queries(%q: !t, %keys: !t, %v: !t) -> !t {
  %0 = opf.matmul %q, %keys : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.matmul %v, %1 : (!t, !t) -> !t
  return %2 : !t
}

// CHECK-LABEL: @values_have_heads_that_keys_lack
// CHECK-NOT: kernel.attention
func.func @values_have_heads_that_keys_lack(%q: !t, %keys: tensor<2x1x8x8xf16>, %v: !t) -> !t {
  %0 = opf.matmul %q, %keys : (!t, tensor<2x1x8x8xf16>) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.matmul %1, %v : (!t, !t) -> !t
  return %2 : !t
}

// The lowest f16 does not swallow a score, which still counts in a row that it hides wholly. So that mask stays a bias.
!both = tensor<2x1x4x4xi1>
// CHECK-LABEL: @causal_and_padding
// CHECK: kernel.attention %q, %q, %q, %padding {layout = "dense", causal = "top_left"}
// CHECK-NEXT: mask(
// CHECK: kernel.attention %q, %q, %q, %padding {layout = "dense"}
// CHECK-NEXT: score(
func.func @causal_and_padding(%q: !t, %padding: tensor<2x1x1x4xi1>) -> (!t, !t) {
  %rows = opf.iota {axis = 0} : () -> tensor<4x1xi32>
  %columns = opf.iota {axis = 0} : () -> tensor<4xi32>
  %causal = opf.compare %columns, %rows {predicate = "le"} : (tensor<4xi32>, tensor<4x1xi32>) -> tensor<4x4xi1>
  %both = opf.and %causal, %padding : (tensor<4x4xi1>, tensor<2x1x1x4xi1>) -> !both
  %zero = arith.constant dense<0.0> : !s
  %lowest = arith.constant dense<-65504.0> : !s
  %added = opf.select %both, %zero, %lowest : (!both, !s, !s) -> tensor<2x1x4x4xf16>
  %0 = opf.attention %q, %q, %q, %both : (!t, !t, !t, !both) -> !t
  %1 = opf.attention %q, %q, %q, %added : (!t, !t, !t, tensor<2x1x4x4xf16>) -> !t
  return %0, %1 : !t, !t
}

// CHECK-LABEL: @keys_along_the_rows
// CHECK: kernel.attention
// CHECK-NOT: opf.matmul
func.func @keys_along_the_rows(%k: !t, %queries: !t, %v: !t) -> !t {
  %0 = opf.matmul %k, %queries : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = 2} : (!t) -> !t
  %2 = opf.matmul %v, %1 : (!t, !t) -> !t
  return %2 : !t
}

// The first slice drops the sink. The second drops a key, and keeps the sink.
!wide = tensor<2x4x8x9xf16>
// CHECK-LABEL: @sinks
// CHECK: kernel.attention {{.*}}sinks} : ({{.*}}, tensor<4xf16>)
// CHECK-NOT: kernel.attention
func.func @sinks(%q: !t, %sinks: tensor<4x1x1xf16>) -> (!t, !t) {
  %column = opf.broadcast %sinks : (tensor<4x1x1xf16>) -> tensor<2x4x8x1xf16>
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.concat %0, %column {axis = -1} : (!t, tensor<2x4x8x1xf16>) -> !wide
  %2 = opf.softmax %1 {axis = -1} : (!wide) -> !wide
  %3 = opf.slice %2 {axis = -1, stop = -1} : (!wide) -> !t
  %4 = opf.matmul %3, %q : (!t, !t) -> !t
  %5 = opf.matmul %q, %q : (!t, !t) -> !t
  %6 = opf.concat %5, %column {axis = -1} : (!t, tensor<2x4x8x1xf16>) -> !wide
  %7 = opf.softmax %6 {axis = -1} : (!wide) -> !wide
  %8 = opf.slice %7 {axis = -1, start = 1} : (!wide) -> !t
  %9 = opf.matmul %8, %q : (!t, !t) -> !t
  return %4, %9 : !t, !t
}

// Zeroing the weights of keys that the softmax saw is not a mask: the others do not add up to 1.
// CHECK-LABEL: @weights_zeroed_afterwards
// CHECK-NOT: kernel.attention
func.func @weights_zeroed_afterwards(%q: !t, %kept: tensor<8xi1>) -> !t {
  %zero = arith.constant dense<0.0> : !s
  %0 = opf.matmul %q, %q : (!t, !t) -> !t
  %1 = opf.softmax %0 {axis = -1} : (!t) -> !t
  %2 = opf.select %kept, %1, %zero : (tensor<8xi1>, !t, !s) -> !t
  %3 = opf.matmul %2, %q : (!t, !t) -> !t
  return %3 : !t
}

// CHECK-LABEL: @widened_for_the_scores
// CHECK-NOT: opf.cast
// CHECK: kernel.attention {{.*}} : (tensor<2x8x4x8xf16>, tensor<2x8x4x8xf16>, tensor<2x8x4x8xf16>)
func.func @widened_for_the_scores(%q: !t) -> !t {
  %0 = opf.cast %q : (!t) -> tensor<2x4x8x8xf32>
  %1 = opf.matmul %0, %0 : (tensor<2x4x8x8xf32>, tensor<2x4x8x8xf32>) -> tensor<2x4x8x8xf32>
  %2 = opf.softmax %1 {axis = -1} : (tensor<2x4x8x8xf32>) -> tensor<2x4x8x8xf32>
  %3 = opf.cast %2 : (tensor<2x4x8x8xf32>) -> !t
  %4 = opf.matmul %3, %q : (!t, !t) -> !t
  return %4 : !t
}
