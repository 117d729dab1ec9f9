// Attention is one launch, whose blocks have fewer warps when there are few queries.

!t = tensor<1x?x8x128xf16>
func.func @main(%q: !t, %k: !t, %v: !t) -> !t {
  %0 = opf.attention %q, %k, %v {causal = "bottom_right"} : (!t, !t, !t) -> !t
  return %0 : !t
}

// The size of %v is not given, and follows from that of %k.
// RUN: opfuse-opt %s --emit plan --input q=1x4096x8x128 --input k=1x4096x8x128 | filecheck %s --check-prefix=PREFILL
// PREFILL:      argument %v: 1x4096x8x128xf16
// PREFILL:      launch attention_dense_d128 grid=132 cluster=1 threads=384
// PREFILL-NEXT:   variant HopperAttention<
// PREFILL-NEXT:   buffers %q, %k, %v, result0
// PREFILL-NEXT: return

// RUN: opfuse-opt %s --emit plan --input q=1x1x8x128 --input k=1x32768x8x128 | filecheck %s --check-prefix=DECODE
// DECODE:     launch attention_dense_d128 grid=132 cluster=1 threads=256
// DECODE-NOT: launch

// RUN: opfuse-opt %s --emit plan --target sm_80 | filecheck %s --check-prefix=AMPERE
// AMPERE:      launch attention_dense_mma_d128
// AMPERE-NEXT:   variant AmpereAttention<

// RUN: not opfuse-opt %s --emit plan --input k=1x5x8x128 --input v=1x6x8x128 2>&1 | filecheck %s --check-prefix=SIZES
// SIZES: attention.mlir:5:3: error: expected {{.*}} to be equal to 5 {{.*}}, got 6
