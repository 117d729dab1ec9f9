// Many sequences of a few keys run without tensor cores. A few such sequences, or longer ones, do not.

!t = tensor<?x?x8x64xbf16>
func.func @main(%q: !t) -> !t {
  %0 = opf.attention %q, %q, %q : (!t, !t, !t) -> !t
  return %0 : !t
}

// RUN: opfuse-opt %s --emit plan --input q=4096x4x8x64 | filecheck %s --check-prefix=MANY
// MANY:      launch attention_dense_few_keys
// MANY-NEXT:   variant FewKeysAttention<Spec, 8, 8, 1, 1>

// RUN: opfuse-opt %s --emit plan --input q=4x4x8x64 | filecheck %s --check-prefix=TILED
// RUN: opfuse-opt %s --emit plan --input q=4096x16x8x64 | filecheck %s --check-prefix=TILED
// TILED:     launch attention_dense
// TILED-NOT: FewKeysAttention
