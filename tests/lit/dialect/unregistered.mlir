// RUN: opfuse-opt %s --allow-unregistered-dialect --split-input-file --verify-diagnostics -p to-kernels | filecheck %s
// RUN: not opfuse-opt %s --allow-unregistered-dialect --split-input-file -p to-cuda 2>&1 | filecheck %s --check-prefix=LOWER

!m = tensor<8x8xf32>

// Equal ops are not merged, unused ones stay, and the ops around them fuse.
// CHECK: "my.mesh"() {size = 2 : i64}
// CHECK-LABEL: @kept
// CHECK-NEXT: %[[TOKEN:.*]] = "my.begin"() : () -> !my.token
// CHECK-NEXT: kernel.gemm
// CHECK: opf.relu
// CHECK: "my.all_reduce"(%{{.*}}, %[[TOKEN]]) {kind = #my.kind<sum>}
// CHECK-NEXT: "my.all_reduce"
// CHECK-NEXT: kernel.map
// LOWER: error: 'my.begin' is of an unknown dialect, so it cannot be run, checked or lowered
"my.mesh"() {size = 2} : () -> ()
func.func @kept(%x: !m) -> !m {
  %token = "my.begin"() : () -> !my.token
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  %1 = opf.relu %0 : (!m) -> !m
  %2 = "my.all_reduce"(%1, %token) {kind = #my.kind<sum>} : (!m, !my.token) -> !m
  %3 = "my.all_reduce"(%1, %token) {kind = #my.kind<sum>} : (!m, !my.token) -> !m
  %4 = opf.neg %2 : (!m) -> !m
  return %4 : !m
}

// -----

!m = tensor<8x8xf32>

// The kernel moves down to the relu. The op whose region reads the product follows it, still before "my.second".
// CHECK-LABEL: @in_order
// CHECK-NEXT: kernel.gemm
// CHECK: "my.first"() ({
// CHECK-NEXT: opf.neg
// CHECK-NEXT: opf.neg
// CHECK: "my.second"
func.func @in_order(%x: !m) -> !m {
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  "my.first"() ({
    %a = opf.neg %0 : (!m) -> !m
    %b = opf.neg %0 : (!m) -> !m
    "my.yield"(%a, %b) : (!m, !m) -> ()
  }) : () -> ()
  "my.second"() : () -> ()
  %1 = opf.relu %0 : (!m) -> !m
  return %1 : !m
}

// -----

// CHECK-LABEL: @beside_linalg
// CHECK: kernel.map
// CHECK: "tosa.abs"
// CHECK: kernel.map
func.func @beside_linalg(%x: tensor<?xf32>) -> tensor<?xf32> {
  %0 = math.exp %x : tensor<?xf32>
  %1 = "tosa.abs"(%0) : (tensor<?xf32>) -> tensor<?xf32>
  %2 = arith.mulf %1, %x : tensor<?xf32>
  return %2 : tensor<?xf32>
}

// -----

func.func @still_verified(%x: tensor<4xf32>) {
  %0 = "my.quantize"(%x) : (tensor<4xf32>) -> tensor<4xi4>
  // expected-error @+1 {{'opf.neg' expected an index or a tensor of}}
  %1 = opf.neg %0 : (tensor<4xi4>) -> tensor<4xi8>
  return
}

// -----

func.func @known_dialect(%x: tensor<4xf32>) {
  // expected-error @+1 {{unknown op 'opf.rellu'; did you mean 'opf.relu'?}}
  %0 = "opf.rellu"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return
}
