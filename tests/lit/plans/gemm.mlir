// The GEMM's variant follows the sizes of the call and the target.

func.func @main(%a: tensor<?x?xbf16>, %b: tensor<?x?xbf16>) -> tensor<?x?xbf16> {
  %0 = opf.matmul %a, %b : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %0 : tensor<?x?xbf16>
}

// A large product takes the widest tile, on a persistent grid of one block for each multiprocessor.
// RUN: opfuse-opt %s --emit plan --input a=8192x4096 --input b=4096x4096 | filecheck %s --check-prefix=LARGE
// LARGE:      plan @main target=sm_90a multiprocessors=132
// LARGE-NEXT: argument %a: 8192x4096xbf16
// LARGE-NEXT: argument %b: 4096x4096xbf16
// LARGE-NEXT: buffer result0: 33554432xbf16 bytes=67108864
// LARGE-NEXT: memory scratch=0 workspace={{[0-9]+}}
// LARGE-NEXT: step gemm lines=4
// LARGE-NEXT:   launch gemm_128x256{{[a-z_]*}} grid=132 cluster={{[12]}} threads=384 shared={{[1-9][0-9]+}}
// LARGE-NEXT:     variant {{.*}}<128, 256,
// LARGE-NEXT:     buffers %a, %b, result0
// LARGE-NEXT: return result0: 8192x4096xbf16

// A program that is already lowered keeps its target.
// RUN: opfuse-opt %s -p 'to-cuda{target=sm_80}' --emit plan --input a=8192x4096 --input b=4096x4096 \
// RUN:   | filecheck %s --check-prefix=AMPERE
// AMPERE: plan @main target=sm_80
// AMPERE: launch gemm_mma grid=2048 cluster=1 threads=128
// AMPERE-NOT: launch

// With few tiles and a long K, blocks split K and a second launch sums their f32 partial results.
// RUN: opfuse-opt %s --emit plan --input a=16x65536 --input b=65536x64 | filecheck %s --check-prefixes=SPLIT,SPLIT90
// RUN: opfuse-opt %s --emit plan --input a=16x65536 --input b=65536x64 --target sm_80 \
// RUN:   | filecheck %s --check-prefixes=SPLIT,SPLIT80
// SPLIT:   buffer scratch0: {{[0-9]+}}xf32
// SPLIT90: launch gemm_partial_16x64
// SPLIT80: launch gemm_partial_mma
// SPLIT:   buffers %a, %b, scratch0
// SPLIT-NEXT: launch gemm_sum
// SPLIT:   buffers {{.*}}result0

// TMA needs rows that start at multiples of 16 bytes, so an operand with an odd K is first copied.
// RUN: opfuse-opt %s --emit plan --input a=512x1001 --input b=1001x512 | filecheck %s --check-prefix=ODD
// ODD:      launch copy
// ODD:      buffers %a, scratch0
// ODD-NEXT: launch gemm_{{[0-9]+x[0-9]+}}
// ODD:      buffers %b, result0, scratch0
