// A map keeps its accesses wide on rows that are odd, short or gathered.

func.func @bias(%x: tensor<?x?xbf16>, %bias: tensor<?xbf16>) -> tensor<?x?xbf16> {
  %0 = opf.add %x, %bias : (tensor<?x?xbf16>, tensor<?xbf16>) -> tensor<?x?xbf16>
  return %0 : tensor<?x?xbf16>
}

// RUN: opfuse-opt %s --emit plan --entry bias --input x=65536x1023 | filecheck %s --check-prefix=ODD
// ODD: Flat<AccessModes<8, false, CONTIGUOUS, STRIDED, CONTIGUOUS>

// A small one has a thread for each point.
// RUN: opfuse-opt %s --emit plan --entry bias --input x=16x1023 | filecheck %s --check-prefix=SMALL
// SMALL: AccessModes<1,

func.func @columns(%x: tensor<?x1024xbf16>, %y: tensor<?x?xbf16>) -> tensor<?x?xbf16> {
  %0 = opf.concat %x, %y {axis = 1} : (tensor<?x1024xbf16>, tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %0 : tensor<?x?xbf16>
}

// RUN: opfuse-opt %s --emit plan --entry columns --input x=999x1024 --input y=999x100 | filecheck %s --check-prefix=HALF
// HALF: AccessModes<4, {{.*}} Load<bf16, CONTIGUOUS, 1>, Load<bf16, CONTIGUOUS, 1>

// RUN: opfuse-opt %s --emit plan --entry columns --input x=999x1024 --input y=999x101 | filecheck %s --check-prefix=PEEL
// PEEL: Peeled<AccessModes<8, {{.*}} Load<bf16, UNALIGNED, 1>, Load<bf16, UNALIGNED, 1>

// The index is loaded once for each vector, and the last two axes count as one.
func.func @take(%table: tensor<999x12x6xbf16>, %ids: tensor<9999xi64>) -> tensor<9999x12x6xbf16> {
  %0 = opf.take %table, %ids {axis = 0} : (tensor<999x12x6xbf16>, tensor<9999xi64>) -> tensor<9999x12x6xbf16>
  return %0 : tensor<9999x12x6xbf16>
}

// RUN: opfuse-opt %s --emit plan --entry take | filecheck %s --check-prefix=TAKE
// TAKE: AccessModes<8, {{.*}} Load<i64, BROADCAST>, Load<bf16, CONTIGUOUS, 2>

func.func @transpose(%x: tensor<?x?xbf16>) -> tensor<?x?xbf16> {
  %0 = opf.transpose %x {perm = [1, 0]} : (tensor<?x?xbf16>) -> tensor<?x?xbf16>
  return %0 : tensor<?x?xbf16>
}

// RUN: opfuse-opt %s --emit plan --entry transpose --input x=4097x4095 | filecheck %s --check-prefix=SHARED
// SHARED: SharedTranspose<

// Whole short rows go to a block. With 32 columns, square tiles are full.
// RUN: opfuse-opt %s --emit plan --entry transpose --input x=19x999999 | filecheck %s --check-prefix=WHOLE
// WHOLE: InterleavingMap<
// RUN: opfuse-opt %s --emit plan --entry transpose --input x=32x999999 | filecheck %s --check-prefix=SHARED

// A thread keeps to one column, and so to one part: the loads share the instructions of the first.
func.func @stack(%x: tensor<?x1xbf16>, %y: tensor<?x2xbf16>) -> tensor<?x3xbf16> {
  %0 = opf.concat %x, %y {axis = 1} : (tensor<?x1xbf16>, tensor<?x2xbf16>) -> tensor<?x3xbf16>
  return %0 : tensor<?x3xbf16>
}

// RUN: opfuse-opt %s --emit plan --entry stack --input x=999999x1 | filecheck %s --check-prefix=STACK
// STACK: ColumnMap<{{.*}} Types<ColumnLoad<0, 0, 0>, ColumnLoad<1, 0, 0>>>
