// The kernel and its tiles follow from the type, the head sizes, the lengths and the mask.
// HopperAttention's arguments: head sizes of Q and V, keys, stages of KV and Q, consumers, shares the SM,
// prescaled, the bytes of a staging copy, whether it goes through L1, and how each input of the regions is read.
// AmpereAttention's arguments: head sizes of Q and V, keys, warps, fragments, slices.

// RUN: opfuse-opt %s --split-input-file --emit plan | filecheck %s

// CHECK-LABEL: plan @main
// CHECK:       variant AmpereAttention<Spec, 64, 64, {{[0-9]+}}, 4, 1, 1,
func.func @main(%x: tensor<8x1024x12x64xf32>) -> tensor<8x1024x12x64xf32> {
  %0 = opf.attention %x, %x, %x
      : (tensor<8x1024x12x64xf32>, tensor<8x1024x12x64xf32>, tensor<8x1024x12x64xf32>) -> tensor<8x1024x12x64xf32>
  return %0 : tensor<8x1024x12x64xf32>
}

// -----

// Two warpgroups share the features of a large head, and four warps those of a few rows.
// CHECK-LABEL: plan @main
// CHECK:       variant HopperAttention<Spec, 512, 512, 32, 2, 1, 2,
!large = tensor<1x4096x1x512xbf16>
func.func @main(%x: !large) -> !large {
  %0 = opf.attention %x, %x, %x : (!large, !large, !large) -> !large
  return %0 : !large
}

// -----

// CHECK-LABEL: plan @main
// CHECK-NOT:   launch copy
// CHECK:       variant AmpereAttention<Spec, 576, 512, {{[0-9]+}}, 4, 1, 4,
!cache = tensor<64x4096x1x576xbf16>
func.func @main(%q: tensor<64x1x16x576xbf16>, %k: !cache) -> tensor<64x1x16x512xbf16> {
  %v = opf.slice %k {axis = 3, stop = 512} : (!cache) -> tensor<64x4096x1x512xbf16>
  %0 = opf.attention %q, %k, %v : (tensor<64x1x16x576xbf16>, !cache, tensor<64x4096x1x512xbf16>) -> tensor<64x1x16x512xbf16>
  return %0 : tensor<64x1x16x512xbf16>
}

// -----

// CHECK-LABEL: plan @main
// CHECK:       variant HopperAttention<Spec, 192, 128, 128,
!keys = tensor<2x4096x16x192xbf16>
!values = tensor<2x4096x16x128xbf16>
func.func @main(%k: !keys, %v: !values) -> !values {
  %0 = opf.attention %k, %k, %v : (!keys, !keys, !values) -> !values
  return %0 : !values
}

// -----

// A bias that differs between queries is staged. Rows of odd length are padded first, once for the whole batch.
// CHECK-LABEL: plan @main
// CHECK:       buffer scratch0: 472800xbf16
// CHECK:       launch copy
// CHECK:       variant HopperAttention<Spec, 64, 64, 112, 4, 2, 2, false, true, InputModes<16, false, STAGED>,
!image = tensor<64x197x12x64xbf16>
func.func @main(%x: !image, %bias: tensor<12x197x197xbf16>) -> !image {
  %0 = opf.attention %x, %x, %x, %bias : (!image, !image, !image, tensor<12x197x197xbf16>) -> !image
  return %0 : !image
}

// -----

// CHECK-LABEL: plan @main
// CHECK-NOT:   launch copy
// CHECK:       variant HopperAttention<Spec, 64, 64, 112, 4, 2, 2, false, false, InputModes<16, false, BY_KEY>,
!image = tensor<64x197x12x64xbf16>
func.func @main(%x: !image, %mask: tensor<64x1x1x197xi1>) -> !image {
  %0 = opf.attention %x, %x, %x, %mask : (!image, !image, !image, tensor<64x1x1x197xi1>) -> !image
  return %0 : !image
}

// -----

// A bias that is read once stays where it is, if its rows allow copies of 4 bytes or more.
// CHECK-LABEL: plan @main
// CHECK-NOT:   launch copy
// CHECK:       variant HopperAttention<{{.*}} InputModes<8, false, STAGED>,
!audio = tensor<2x1500x16x64xbf16>
func.func @main(%x: !audio, %bias: tensor<2x16x1500x1500xbf16>) -> !audio {
  %0 = opf.attention %x, %x, %x, %bias : (!audio, !audio, !audio, tensor<2x16x1500x1500xbf16>) -> !audio
  return %0 : !audio
}

// -----

// Tiles of 192 rows make one wave here, where those of 128 would leave half of a second one empty.
// CHECK-LABEL: plan @main
// CHECK:       variant HopperAttention<Spec, 64, 64, 96, 4, 2, 3,
!text = tensor<1x2048x12x64xbf16>
func.func @main(%x: !text) -> !text {
  %0 = opf.attention %x, %x, %x : (!text, !text, !text) -> !text
  return %0 : !text
}

// -----

// Many short sequences take two blocks on each multiprocessor.
// CHECK-LABEL: plan @main
// CHECK:       launch attention_dense_d32 grid=264
// CHECK-NEXT:  variant HopperAttention<Spec, 32, 32, 64,
!windows = tensor<4096x49x3x32xf16>
func.func @main(%x: !windows) -> !windows {
  %0 = opf.attention %x, %x, %x : (!windows, !windows, !windows) -> !windows
  return %0 : !windows
}

// -----

// CHECK-LABEL: plan @main
// CHECK:       slow attention with a head size of 4096 in f32 has no tensor-core kernel
!huge = tensor<1x64x1x4096xf32>
func.func @main(%x: !huge) -> !huge {
  %0 = opf.attention %x, %x, %x : (!huge, !huge, !huge) -> !huge
  return %0 : !huge
}

// -----

// Short packed sequences of a small, grouped head take four consumers.
// CHECK-LABEL: plan @main
// CHECK:       launch attention_packed_d32 grid=132 cluster=1 threads=640
!q = tensor<8000x128x32xbf16>
!k = tensor<8000x16x32xbf16>
func.func @main(%q: !q, %k: !k, %starts: tensor<33xi32>) -> !q {
  %0 = opf.varlen_attention %q, %k, %k, %starts, %starts : (!q, !k, !k, tensor<33xi32>, tensor<33xi32>) -> !q
  return %0 : !q
}

// -----

// A bias that all of a head's queries share is not staged, unless a tile has several heads. Then it goes through L1.
// CHECK-LABEL: plan @main
// CHECK:       variant HopperAttention<{{.*}} InputModes<16, false, BY_HEAD>,
// CHECK:       variant HopperAttention<{{.*}} InputModes<16, true, STAGED>,
!q = tensor<4x1024x16x64xbf16>
!k = tensor<4x1024x4x64xbf16>
!bias = tensor<4x16x1x1024xbf16>
func.func @main(%x: !q, %k: !k, %bias: !bias) -> !q {
  %0 = opf.attention %x, %x, %x, %bias : (!q, !q, !q, !bias) -> !q
  %1 = opf.attention %0, %k, %k, %bias : (!q, !k, !k, !bias) -> !q
  return %1 : !q
}

// -----

// A bias that the heads share still differs between a tile's rows.
// CHECK-LABEL: plan @main
// CHECK:       variant HopperAttention<{{.*}} InputModes<16, false, STAGED>,
!q = tensor<4x1024x16x64xbf16>
func.func @main(%x: !q, %bias: tensor<1024x1024xbf16>) -> !q {
  %0 = opf.attention %x, %x, %x, %bias : (!q, !q, !q, tensor<1024x1024xbf16>) -> !q
  return %0 : !q
}
