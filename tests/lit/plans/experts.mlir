// RUN: opfuse-opt %s --emit plan --input logits=1x8 | filecheck %s --check-prefix=SKIPPED
// RUN: opfuse-opt %s --emit plan --input logits=2x8 | filecheck %s --check-prefix=SORTED
// RUN: opfuse-opt %s -p to-cuda | filecheck %s

// SKIPPED: launch route
// SKIPPED-NOT: SortInBlock
// SKIPPED: UnsortedGroups
// SORTED: launch route_and_sort

!logits = tensor<?x8xf32>
!ids = tensor<?xi32>
!rows = tensor<?x64xbf16>
!stack = tensor<8x64x64xbf16>
!offsets = tensor<9xi32>

// The products' rows are read only through the inverse, so one token needs no sort.
// CHECK-LABEL: func.func @main
// CHECK: unsorted_up_to = 2
func.func @main(%logits: !logits, %x: tensor<4x64xbf16>, %stack: !stack) -> !rows {
  %y, %order, %inverse = func.call @product(%logits, %x, %stack) : (!logits, tensor<4x64xbf16>, !stack) -> (!rows, !ids, !ids)
  %0 = opf.take %y, %inverse {axis = 0} : (!rows, !ids) -> !rows
  return %0 : !rows
}

// CHECK-LABEL: func.func @sorted_rows_are_returned
// CHECK-NOT: unsorted_up_to = 2
func.func @sorted_rows_are_returned(%logits: !logits, %x: tensor<4x64xbf16>, %stack: !stack) -> !rows {
  %y, %order, %inverse = func.call @product(%logits, %x, %stack) : (!logits, tensor<4x64xbf16>, !stack) -> (!rows, !ids, !ids)
  return %y : !rows
}

// CHECK-LABEL: func.func @rows_are_read_by_another_list
// CHECK-NOT: unsorted_up_to = 2
func.func @rows_are_read_by_another_list(%logits: !logits, %x: tensor<4x64xbf16>, %stack: !stack, %at: !ids) -> !rows {
  %y, %order, %inverse = func.call @product(%logits, %x, %stack) : (!logits, tensor<4x64xbf16>, !stack) -> (!rows, !ids, !ids)
  %0 = opf.take %y, %at {axis = 0} : (!rows, !ids) -> !rows
  return %0 : !rows
}

// CHECK-LABEL: func.func @the_inverse_is_returned
// CHECK-NOT: unsorted_up_to = 2
func.func @the_inverse_is_returned(%logits: !logits, %x: tensor<4x64xbf16>, %stack: !stack) -> (!rows, !ids) {
  %y, %order, %inverse = func.call @product(%logits, %x, %stack) : (!logits, tensor<4x64xbf16>, !stack) -> (!rows, !ids, !ids)
  %0 = opf.take %y, %inverse {axis = 0} : (!rows, !ids) -> !rows
  return %0, %inverse : !rows, !ids
}

// CHECK-LABEL: func.func @the_inverse_reads_something_else
// CHECK-NOT: unsorted_up_to = 2
func.func @the_inverse_reads_something_else(%logits: !logits, %x: tensor<4x64xbf16>, %stack: !stack) -> !rows {
  %y, %order, %inverse = func.call @product(%logits, %x, %stack) : (!logits, tensor<4x64xbf16>, !stack) -> (!rows, !ids, !ids)
  %0 = opf.take %y, %inverse {axis = 0} : (!rows, !ids) -> !rows
  %1 = opf.take %x, %inverse {axis = 0} : (tensor<4x64xbf16>, !ids) -> !rows
  %2 = opf.add %0, %1 : (!rows, !rows) -> !rows
  return %2 : !rows
}

func.func private @product(%logits: !logits, %x: tensor<4x64xbf16>, %stack: !stack) -> (!rows, !ids, !ids) {
  %best, %picked = opf.topk %logits {k = 2} : (!logits) -> (tensor<?x2xf32>, tensor<?x2xi32>)
  %ids = opf.reshape %picked : (tensor<?x2xi32>) -> !ids
  %sort:4 = kernel.counting_sort %ids {groups = 8} : (!ids) -> (!ids, !ids, !ids, !offsets)
  %rows = opf.take %x, %sort#1 {axis = 0} : (tensor<4x64xbf16>, !ids) -> !rows
  %y = opf.grouped_matmul %rows, %stack, %sort#3 : (!rows, !stack, !offsets) -> !rows
  return %y, %sort#1, %sort#2 : !rows, !ids, !ids
}
