// RUN: opfuse-run %s --target cpu --constant 'w*' --constant scale=[2,4] --input x=[1,1] --input w0=[1,2] --input w1=[3,4] --check | filecheck %s
// RUN: not opfuse-run %s --target cpu --constant scael 2>&1 | filecheck %s --check-prefix=WRONG

// CHECK: result 0: tensor<2xf32> [9, 25]
// CHECK: check passed
// WRONG: the constant 'scael' is not an argument of @main; did you mean 'scale'?
!t = tensor<2xf32>
func.func @main(%w0: !t, %x: !t, %w1: !t, %scale: !t) -> !t {
  %0 = opf.add %w0, %w1 : (!t, !t) -> !t
  %1 = opf.mul %0, %scale : (!t, !t) -> !t
  %2 = opf.add %1, %x : (!t, !t) -> !t
  return %2 : !t
}
