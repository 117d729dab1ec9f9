// A scan is one launch. Tiles of one row pass their totals through the persistent workspace.

// input: x=8x2000
func.func @main(%x: tensor<?x?xi32>) -> tensor<?x?xi32> {
  %0 = opf.cumsum %x {axis = -1} : (tensor<?x?xi32>) -> tensor<?x?xi32>
  return %0 : tensor<?x?xi32>
}

// RUN: opfuse-opt %s --emit plan | filecheck %s --check-prefix=SHORT
// SHORT:      argument %x: 8x2000xi32
// SHORT:      memory scratch=0 workspace=0
// SHORT-NEXT: step scan_cumsum lines=5
// SHORT-NEXT:   launch scan_cumsum_tiles grid=8
// SHORT-NOT:    launch

// No array is made, so the sizes may exceed the machine's memory.
// RUN: opfuse-opt %s --emit plan --input x=1x100000000000 | filecheck %s --check-prefix=LONG
// LONG:      launch scan_cumsum_tiles
// LONG:      buffers %x, result0, workspace
// LONG-NEXT: return result0: 1x100000000000xi32

// Long odd rows are peeled, and short ones go through shared memory.
// RUN: opfuse-opt %s --emit plan --input x=3x30000001 | filecheck %s --check-prefix=PEELED
// PEELED: ScanTiles<{{.*}} Peeled<AccessModes<4, true, CONTIGUOUS, CONTIGUOUS>
// RUN: opfuse-opt %s --emit plan --input x=1000000x33 | filecheck %s --check-prefix=ODD
// ODD:     launch scan_cumsum_staged
// ODD-NOT: launch

// RUN: opfuse-opt %s --emit plan --input x=0x5 | filecheck %s --check-prefix=EMPTY
// EMPTY-NOT: launch
// EMPTY:     return result0: 0x5xi32

// RUN: not opfuse-opt %s --emit plan --input xx=3x3 2>&1 | filecheck %s --check-prefix=NAME
// NAME: error: @main has no argument 'xx'; did you mean 'x'?

// RUN: not opfuse-opt %s --emit plan --input x=3x3x3 2>&1 | filecheck %s --check-prefix=RANK
// RANK: scan.mlir:4:1: error: expected the argument 'x' to be tensor<?x?xi32>, got shape [3, 3, 3]

// RUN: not opfuse-opt %s --input x=3x3 2>&1 | filecheck %s --check-prefix=UNUSED
// UNUSED: error: --input, --entry and --tf32 describe a call, so they need --emit plan
