// RUN: opfuse-opt %s -p route-attention,fuse-gemm --remarks --verify-diagnostics

!m = tensor<8x8xf16>

func.func @main(%x: !m, %addend: tensor<3x8x8xf16>) -> (tensor<3x8x8xf16>, !m) {
  // expected-remark @below {{'opf.matmul' was made a kernel.gemm}}
  %0 = opf.matmul %x, %x : (!m, !m) -> !m
  // expected-remark @below {{'opf.relu' was fused into the product's epilogue}}
  %1 = opf.relu %0 : (!m) -> !m
  // expected-remark @below {{was not fused into the product's epilogue: the addend has more elements than the product}}
  %2 = opf.add %1, %addend : (!m, tensor<3x8x8xf16>) -> tensor<3x8x8xf16>

  // expected-remark @below {{made a kernel.gemm}}
  %3 = opf.matmul %x, %x : (!m, !m) -> !m
  %4 = opf.softmax %3 {axis = 0} : (!m) -> !m
  // expected-remark-re @below {{was not fused {{.*}} as attention: the softmax does not run over the keys}}
  // expected-remark @below {{made a kernel.gemm}}
  %5 = opf.matmul %4, %x : (!m, !m) -> !m
  return %2, %5 : tensor<3x8x8xf16>, !m
}
