// RUN: opfuse-opt %s -p to-kernels,fuse-routing --check-each | filecheck %s

!scores = tensor<5x8xf32>
!picked = tensor<5x2xf32>
!ids = tensor<10xi32>

// CHECK-LABEL: @router
// CHECK: kernel.route %logits :
// CHECK: kernel.reduce
// CHECK: kernel.sort
// CHECK: kernel.map
// CHECK: kernel.yield {{.*}} : {{.*}}tensor<5x2xf32>
// CHECK: kernel.counting_sort
func.func @router(%logits: !scores) -> (!picked, !ids) {
  %0 = opf.softmax %logits {axis = 1} : (!scores) -> !scores
  %1, %2 = opf.topk %0 {k = 2} : (!scores) -> (!picked, tensor<5x2xi32>)
  %3 = opf.exp %1 : (!picked) -> !picked
  %4 = opf.reshape %2 : (tensor<5x2xi32>) -> !ids
  %5:4 = kernel.counting_sort %4 {groups = 8} : (!ids) -> (!ids, !ids, !ids, tensor<9xi32>)
  return %3, %5#1 : !picked, !ids
}

// A softmax over the tokens stays outside.
// CHECK-LABEL: @mixes_tokens
// CHECK-NEXT: %[[SCORES:.*]] = kernel.reduce %logits {axes = [0 : i64]}
// CHECK: kernel.route %[[SCORES]] :
func.func @mixes_tokens(%logits: !scores) -> !ids {
  %0 = opf.softmax %logits {axis = 0} : (!scores) -> !scores
  %1, %2 = opf.topk %0 {k = 2} : (!scores) -> (!picked, tensor<5x2xi32>)
  %3 = opf.reshape %2 : (tensor<5x2xi32>) -> !ids
  %4:4 = kernel.counting_sort %3 {groups = 8} : (!ids) -> (!ids, !ids, !ids, tensor<9xi32>)
  return %4#1 : !ids
}

// CHECK-LABEL: @no_experts
// CHECK-NOT: kernel.route
func.func @no_experts(%logits: !scores) -> !picked {
  %0 = opf.softmax %logits {axis = 1} : (!scores) -> !scores
  %1, %2 = opf.topk %0 {k = 2} : (!scores) -> (!picked, tensor<5x2xi32>)
  return %1 : !picked
}

// CHECK-LABEL: @rows_too_long
// CHECK-NOT: kernel.route
func.func @rows_too_long(%logits: tensor<5x2000xf32>) -> !ids {
  %0, %1 = opf.topk %logits {k = 2} : (tensor<5x2000xf32>) -> (!picked, tensor<5x2xi32>)
  %2 = opf.reshape %1 : (tensor<5x2xi32>) -> !ids
  %3:4 = kernel.counting_sort %2 {groups = 2000} : (!ids) -> (!ids, !ids, !ids, tensor<2001xi32>)
  return %3#1 : !ids
}
