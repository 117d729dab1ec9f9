// The GEMM's variant follows the sizes of the call and the target.

func.func @main(%a: tensor<?x?xbf16>, %b: tensor<?x?xbf16>) -> tensor<?x?xbf16> {
  %0 = opf.matmul %a, %b : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %0 : tensor<?x?xbf16>
}

func.func @linear(%a: tensor<?x?xbf16>, %w: tensor<?x?xbf16>) -> tensor<?x?xbf16> {
  %0 = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %1 = opf.matmul %a, %0 : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %1 : tensor<?x?xbf16>
}

func.func @widening(%a: tensor<?x?xbf16>, %w: tensor<?x?xbf16>) -> tensor<?x?xf32> {
  %0 = opf.transpose %w {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %1 = opf.matmul %a, %0 : (tensor<?x?xbf16>, tensor<?x?xbf16>) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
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

// With too few tiles, the blocks of a cluster split K and sum their results, in one launch with no scratch.
// RUN: opfuse-opt %s --emit plan --entry linear --input a=1x4864 --input w=896x4864 | filecheck %s --check-prefix=CLUSTER
// CLUSTER:      memory scratch=0
// CLUSTER:      launch gemm_16x{{[0-9]+}}_split grid={{1[0-3][0-9]}} cluster={{[2-8]}}
// CLUSTER-NOT:  launch

// Just past a multiple of 128 rows, A and B change places, since wgmma takes columns in finer steps.
// RUN: opfuse-opt %s --emit plan --entry linear --input a=257x8192 --input w=8192x8192 | filecheck %s --check-prefix=SWAP
// SWAP: launch gemm_128x136_swapped grid=128

// An f32 result cannot be transposed on its way out, so they do not.
// RUN: opfuse-opt %s --emit plan --entry widening --input a=257x8192 --input w=8192x8192 \
// RUN:   | filecheck %s --check-prefix=WIDE
// WIDE: launch gemm_{{[0-9]+x[0-9]+}} grid

// With a short K and many tiles, two consumers take turns, so that each one's epilogue overlaps the other's main loop.
// RUN: opfuse-opt %s --emit plan --entry linear --input a=8192x384 --input w=4096x384 | filecheck %s --check-prefix=SHORT
// SHORT: launch gemm_128x{{[0-9]+}}_pingpong{{[a-z_]*}} grid=132

// With few rows, tiles use only as many of their columns as gives nearly every multiprocessor a share.
// RUN: opfuse-opt %s --emit plan --entry linear --input a=4x4096 --input w=4608x4096 | filecheck %s --check-prefix=FEW
// FEW: launch gemm_16x64 grid=128 cluster=1

// With still fewer tiles, K has more splits than a cluster has blocks, and a second launch sums them.
// RUN: opfuse-opt %s --emit plan --input a=16x65536 --input b=65536x64 | filecheck %s --check-prefixes=SPLIT,SPLIT90
// RUN: opfuse-opt %s --emit plan --input a=16x65536 --input b=65536x64 --target sm_80 \
// RUN:   | filecheck %s --check-prefixes=SPLIT,SPLIT80
// SPLIT:   buffer scratch0: {{[0-9]+}}xf32
// SPLIT90: launch gemm_partial_16x{{[0-9]+}}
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
