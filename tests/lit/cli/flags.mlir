// RUN: opfuse-opt --pass-pipeline='builtin.module(func.func(cse), fuse-gemm{skip=pair_products})' < %s | filecheck %s
// RUN: opfuse-opt %s -fuse-gemm --dce --verify-each -o %t.mlir && filecheck %s --input-file %t.mlir
// RUN: opfuse-opt %s --fuse-gemm --mlir-print-debuginfo | opfuse-opt - | filecheck %s
// RUN: xdsl-opt %s -p opf-cse,fuse-gemm | filecheck %s
// RUN: xdsl-opt %s -p to-kernels | filecheck %s
// CHECK: kernel.gemm

// RUN: opfuse-opt %s -p cse,fuse-gemm --mlir-print-ir-after-all 2>&1 >/dev/null | filecheck %s --check-prefix=ALL
// ALL: IR Dump After cse
// ALL: opf.matmul
// ALL: IR Dump After fuse-gemm

// RUN: opfuse-opt %s -p cse,fuse-gemm --print-ir-after-change 2>&1 >/dev/null | filecheck %s --check-prefix=CHANGED
// CHANGED-NOT: After cse
// CHANGED: IR Dump After fuse-gemm

// RUN: opfuse-opt %s --fuse-gemm --mlir-pass-statistics --timing 2>&1 >/dev/null | filecheck %s --check-prefix=REPORTS
// REPORTS: fuse-gemm: 2 ops -> 1
// REPORTS: 1 grow_epilogue
// REPORTS: s {{.*}}% fuse-gemm

// RUN: opfuse-opt --list-passes | filecheck %s --check-prefix=LIST
// LIST: Makes each matmul a kernel.gemm
// LIST-NEXT: option skip:
// LIST: option target: sm_90a or sm_80 (default: sm_90a)

// RUN: opfuse-opt %s --to-kernels --emit dot | filecheck %s --check-prefix=DOT
// DOT: subgraph cluster_1 {
// DOT-NEXT: label="kernel.gemm\n8x8xf16"
// DOT-NEXT: label="matmul"
// DOT-NEXT: label="relu"

// RUN: not opfuse-opt %s -p cse,fuse-gem 2>&1 | filecheck %s --check-prefix=TYPO --strict-whitespace
// TYPO: <pipeline>:1:5: error: unknown pass 'fuse-gem'; did you mean 'fuse-gemm'?
// TYPO-NEXT: cse,fuse-gem
// TYPO-NEXT: {{^    \^}}

func.func @main(%x: tensor<8x8xf16>) -> tensor<8x8xf16> {
  %0 = opf.matmul %x, %x : (tensor<8x8xf16>, tensor<8x8xf16>) -> tensor<8x8xf16>
  %1 = opf.relu %0 : (tensor<8x8xf16>) -> tensor<8x8xf16>
  return %1 : tensor<8x8xf16>
}
