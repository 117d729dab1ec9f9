// The schedules of a reduction. After the access modes come the staged operands and their gap, the threads
// of a block and of a row, the rows and the vectors that a thread holds, and whether those stay in registers.

func.func @softmax(%x: tensor<?x?x?xbf16>) -> tensor<?x?x?xbf16> {
  %0 = opf.softmax %x {axis = 1} : (tensor<?x?x?xbf16>) -> tensor<?x?x?xbf16>
  return %0 : tensor<?x?x?xbf16>
}

func.func @sum(%x: tensor<?x?x?xf32>) -> tensor<?xf32> {
  %0 = opf.reduce %x {kind = "sum", axes = [0, 2]} : (tensor<?x?x?xf32>) -> tensor<?xf32>
  return %0 : tensor<?xf32>
}

func.func @permuted(%x: tensor<?x?x?xf32>) -> tensor<f32> {
  %0 = opf.transpose %x {perm = [2, 0, 1]} : (tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %1 = opf.reduce %0 {kind = "max", axes = [0, 1, 2]} : (tensor<?x?x?xf32>) -> tensor<f32>
  return %1 : tensor<f32>
}

func.func @transposed(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %0 = opf.transpose %x {perm = [1, 0]} : (tensor<?x?xf32>) -> tensor<?x?xf32>
  %1 = opf.softmax %0 {axis = 0} : (tensor<?x?xf32>) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}

func.func @sliced(%x: tensor<?x?xbf16>) -> tensor<?xbf16> {
  %0 = opf.slice %x {axis = 1, start = 3} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  %1 = opf.reduce %0 {kind = "min", axes = [1]} : (tensor<?x?xbf16>) -> tensor<?xbf16>
  return %1 : tensor<?xbf16>
}

func.func @reversed(%x: tensor<?x?x?xf32>) -> tensor<?x?xf32> {
  %0 = opf.transpose %x {perm = [2, 1, 0]} : (tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %1 = opf.reduce %0 {kind = "sum", axes = [1]} : (tensor<?x?x?xf32>) -> tensor<?x?xf32>
  return %1 : tensor<?x?xf32>
}

func.func @outermost(%x: tensor<?x?x?xbf16>) -> tensor<?x?x?xbf16> {
  %0 = opf.transpose %x {perm = [2, 1, 0]} : (tensor<?x?x?xbf16>) -> tensor<?x?x?xbf16>
  %1 = opf.softmax %0 {axis = 2} : (tensor<?x?x?xbf16>) -> tensor<?x?x?xbf16>
  return %1 : tensor<?x?x?xbf16>
}

// A long row of an odd length is peeled, and stays in the registers of a cluster.
// RUN: opfuse-opt %s --emit plan --entry softmax --input x=4096x50257x1 | filecheck %s --check-prefix=LONG
// LONG:      memory scratch=0 workspace=0
// LONG:      launch reduce_softmax {{.*}} cluster={{[2-8]}}
// LONG-NEXT:   variant {{.*}} Peeled<AccessModes<8, true, CONTIGUOUS, CONTIGUOUS>>, 0, 0, {{(\d+, ){4}true}}
// LONG-NOT:  launch

// RUN: opfuse-opt %s -p 'to-cuda{target=sm_80}' --emit plan --entry softmax --input x=4096x128256x1 \
// RUN:   | filecheck %s --check-prefix=AMPERE
// AMPERE:     variant {{.*}}>, 0, 0, {{(\d+, ){4}false, 1,}}

// The maximum and the sum share a pass.
// RUN: opfuse-opt %s --emit plan --entry softmax --input x=1x100000000x1 | filecheck %s --check-prefix=HUGE
// HUGE:     launch reduce_softmax_split
// HUGE-NOT: launch reduce_softmax_split
// HUGE:     launch reduce_softmax_combine
// HUGE-NOT: launch reduce_softmax_split
// HUGE:     launch reduce_softmax_write

// RUN: opfuse-opt %s --emit plan --entry softmax --input x=1000000x7x1 | filecheck %s --check-prefix=SHORT
// SHORT: variant {{.*}} AccessModes<1, false, CONTIGUOUS, CONTIGUOUS>, 3, 0, 128, 1, {{\d}}, 7, true

// RUN: opfuse-opt %s --emit plan --entry softmax --input x=32x256x4096 | filecheck %s --check-prefix=COLUMNS
// COLUMNS:     variant {{.*}} Along<AccessModes<4, false, CONTIGUOUS, CONTIGUOUS>, 1>, 0, 0, {{(\d+, ){4}true}}
// COLUMNS-NOT: launch

// Runs of 49 are too short, so each of their places is summed as a column.
// RUN: opfuse-opt %s --emit plan --entry sum --input x=256x2048x49 | filecheck %s --check-prefix=PIECES
// PIECES:      launch reduce_reduce_split
// PIECES-NEXT:   variant Reduce<Body, 1, 2, {{.*}} Along<AccessModes<4, false, CONTIGUOUS, BROADCAST>, 1>
// PIECES:      launch reduce_reduce_combine

// The axes are put back in memory order, and merged.
// RUN: opfuse-opt %s --emit plan --entry permuted --input x=501x300x700 | filecheck %s --check-prefix=PERMUTED
// PERMUTED-NOT:  copy
// PERMUTED:      launch reduce_reduce_split
// PERMUTED-NEXT:   variant Reduce<Body, 1, 2, {{.*}} AccessModes<4, false, CONTIGUOUS, BROADCAST>, 0,

// The results lie across the input. A warp then covers a few columns and a few rows, and fills sectors of both.
// RUN: opfuse-opt %s --emit plan --entry transposed --input x=1024x4096 | filecheck %s --check-prefix=ACROSS
// ACROSS:      variant {{.*}} Along<AccessModes<4, false, STRIDED, CONTIGUOUS>, 1>
// ACROSS-NOT:  launch

// With long odd rows, a transposing copy is faster.
// RUN: opfuse-opt %s --emit plan --entry transposed --input x=4097x4097 | filecheck %s --check-prefix=LAYOUT
// LAYOUT:      launch reduce_softmax
// LAYOUT-NEXT:   variant {{.*}} Peeled<AccessModes<4, true, CONTIGUOUS, CONTIGUOUS>>, 0,
// LAYOUT:      launch copy

// Short sliced rows are staged with the gaps between them.
// RUN: opfuse-opt %s --emit plan --entry sliced --input x=1500000x18 | filecheck %s --check-prefix=SLICED
// SLICED: variant {{.*}} AccessModes<1, false, CONTIGUOUS, BROADCAST>, 1, 4,

// A sum of two terms whose results are transposed runs as a map. One of more terms does not.
// RUN: opfuse-opt %s --emit plan --entry reversed --input x=1024x2x4096 | filecheck %s --check-prefix=PAIRS
// PAIRS: variant {{.*}}Transpose<UnrolledRows<Body, 2,
// RUN: opfuse-opt %s --emit plan --entry reversed --input x=1024x20x4096 | filecheck %s --check-prefix=MORE
// MORE: variant Reduce<

// Rows that fill their sectors in the results come in the input's order. Shorter ones come in tiles.
// RUN: opfuse-opt %s --emit plan --entry outermost --input x=16x64x1024 | filecheck %s --check-prefix=SECTORS
// SECTORS: variant Reduce<Body, 2, 3, 3, i32, AccessModes<
// RUN: opfuse-opt %s --emit plan --entry outermost --input x=8x64x1024 | filecheck %s --check-prefix=TILES
// TILES: variant Reduce<Body, 2, 3, 3, i32, Tiled<
