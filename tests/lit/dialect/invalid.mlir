// RUN: opfuse-opt %s -split-input-file -verify-diagnostics

func.func @contraction(%a: tensor<4x8xf16>, %b: tensor<7x4xf16>) {
  // expected-error @+1 {{'opf.matmul' expected the contracted size of the right operand to be equal to 8, got 7}}
  %0 = opf.matmul %a, %b : (tensor<4x8xf16>, tensor<7x4xf16>) -> tensor<4x4xf16>
  return
}

// -----

func.func @result_shape(%a: tensor<?x8xf16>, %b: tensor<8x4xf16>) {
  // expected-error @+1 {{expected a result of shape [?, 4], got tensor<?x5xf16>}}
  %0 = opf.matmul %a, %b : (tensor<?x8xf16>, tensor<8x4xf16>) -> tensor<?x5xf16>
  return
}

// -----

func.func @narrower_product(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{expected a result with f32 elements or wider ones}}
  %0 = opf.matmul %a, %a : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf16>
  return
}

// -----

func.func @mixed_elements(%a: tensor<4xf16>, %b: tensor<4xf32>) {
  // expected-error @+1 {{expected operands of one element type, got f16 and f32}}
  %0 = opf.add %a, %b : (tensor<4xf16>, tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @broadcast(%a: tensor<4x3xf16>, %b: tensor<4xf16>) {
  // expected-error @+1 {{expected dimension 0 of operand 1 to be equal to 3, got 4}}
  %0 = opf.add %a, %b : (tensor<4x3xf16>, tensor<4xf16>) -> tensor<4x3xf16>
  return
}

// -----

func.func @integer_exp(%a: tensor<4xi32>) {
  // expected-error @+1 {{expected operands to have float elements, got tensor<4xi32>}}
  %0 = opf.exp %a : (tensor<4xi32>) -> tensor<4xi32>
  return
}

// -----

func.func @arity(%a: tensor<4xf32>) {
  // expected-error @+1 {{expected 2 operands (a, b), got 1}}
  %0 = opf.add %a : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @misspelt_op(%a: tensor<4xf32>) {
  // expected-error @+1 {{unknown op 'opf.rellu'; did you mean 'opf.relu'?}}
  %0 = opf.rellu %a : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @misspelt_attribute(%a: tensor<4xf32>) {
  // expected-error @+1 {{has no attribute 'exlusive'; did you mean 'exclusive'?}}
  %0 = opf.cumsum %a {exlusive} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @missing_attribute(%a: tensor<4xf32>) {
  // expected-error @+1 {{expected the attribute 'axis', an integer}}
  %0 = opf.softmax %a : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @axis(%a: tensor<4xf32>) {
  // expected-error @+1 {{expected an axis from -1 to 0, got 1}}
  %0 = opf.softmax %a {axis = 1} : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @perm(%a: tensor<4x4xf32>) {
  // expected-error @+1 {{expected distinct axes, got [1, 1]}}
  %0 = opf.transpose %a {perm = [1, 1]} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @reshape_sizes(%a: tensor<?x4xf32>) {
  // expected-error @+1 {{expected an index operand for each ? of the result (2), got 0}}
  %0 = opf.reshape %a : (tensor<?x4xf32>) -> tensor<?x?xf32>
  return
}

// -----

func.func @heads(%q: tensor<1x4x5x8xf16>, %k: tensor<1x4x2x8xf16>) {
  // expected-error @+1 {{expected the number of query heads to be a multiple of 2, got 5}}
  %0 = opf.attention %q, %k, %k : (tensor<1x4x5x8xf16>, tensor<1x4x2x8xf16>, tensor<1x4x2x8xf16>) -> tensor<1x4x5x8xf16>
  return
}

// -----

func.func @causal(%q: tensor<1x4x2x8xf16>) {
  // expected-error @+1 {{expected 'causal' to be one of "bottom_right", "top_left", got "yes"}}
  %0 = opf.attention %q, %q, %q {causal = "yes"} : (tensor<1x4x2x8xf16>, tensor<1x4x2x8xf16>, tensor<1x4x2x8xf16>) -> tensor<1x4x2x8xf16>
  return
}

// -----

func.func @cycle(%a: tensor<4xf32>) {
  // expected-error @+1 {{%later is not defined before this use}}
  %0 = opf.neg %later : (tensor<4xf32>) -> tensor<4xf32>
  %later = opf.neg %0 : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

// expected-error @+1 {{expected a ranked tensor, got the unranked tensor<*xf32>}}
func.func @unranked(%a: tensor<*xf32>) {
  return
}

// -----

// expected-error @+1 {{got tensor<4xui16>}}
func.func @unsigned(%a: tensor<4xui16>) {
  return
}

// -----

// expected-error @+1 {{did you mean 'opf.donate'?}}
func.func @argument_attribute(%a: tensor<4xf32> {opf.donated}) {
  return
}

// -----

func.func @returns(%a: tensor<4xf32>) -> tensor<4xf16> {
  // expected-error @+1 {{expected the function's result types (tensor<4xf16>), got (tensor<4xf32>)}}
  return %a : tensor<4xf32>
}

// -----

func.func @overflow() {
  // expected-error @+1 {{1.0e9 does not fit in f16}}
  %0 = arith.constant dense<1.0e9> : tensor<f16>
  return
}

// -----

func.func @other_dialect(%a: tensor<4xf32>) {
  // expected-error @+1 {{unknown op 'tosa.abs'; load its plug-in, or keep it with --allow-unregistered-dialect}}
  %0 = "tosa.abs"(%a) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @region_escapes(%a: tensor<4xf32>, %n: index) {
  %0 = kernel.map %a : (tensor<4xf32>) -> tensor<4xf32> body(%x: f32) {
    // expected-error @+1 {{uses a value that is not defined before it, in its own region}}
    %1 = opf.cast %n : (index) -> f32
    kernel.yield %1 : f32
  }
  return
}

// -----

func.func @fold_in_a_map(%a: tensor<4xf32>) {
  // expected-error @+1 {{cannot hold kernel.fold in its region}}
  %0 = kernel.map %a : (tensor<4xf32>) -> tensor<4xf32> body(%x: f32) {
    %1 = kernel.fold %x {kind = "sum"} : (f32) -> f32
    kernel.yield %1 : f32
  }
  return
}

// -----

// expected-error @+1 {{lower the opf program again}}
module attributes {launch.version = "0.0.0"} {
}

// -----

func.func @huge_constant() {
  // expected-error @+1 {{expected a constant of at most 16,777,216 elements; pass a larger}}
  %0 = arith.constant dense<[0.0, 1.0]> : tensor<100000x100000xf32>
  return
}

// -----

func.func @size_for_a_tensor(%x: tensor<4xi64>, %n: index) {
  // expected-error @+1 {{expected operand 'indices' to be a tensor, got index}}
  %0 = opf.take %x, %n {axis = 0} : (tensor<4xi64>, index) -> tensor<i64>
  return
}

// -----

func.func @size_from_contents(%x: tensor<4xi64>) {
  // expected-error @+1 {{expected result 'result' to be a tensor, got index}}
  %0 = opf.reduce %x {kind = "sum", axes = [0]} : (tensor<4xi64>) -> index
  return
}

// -----

func.func @flag_for_an_axis(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{expected an axis from -2 to 1}}
  %0 = opf.transpose %x {perm = [unit, 0]} : (tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// -----

func.func @infinite_cap(%q: tensor<1x1x1x4xf32>) {
  // expected-error @+1 {{expected 'softcap' to be positive and finite, got inf}}
  %0 = opf.attention %q, %q, %q {softcap = 1e999} : (tensor<1x1x1x4xf32>, tensor<1x1x1x4xf32>, tensor<1x1x1x4xf32>) -> tensor<1x1x1x4xf32>
  return
}

// -----

func.func @row_result_that_varies(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{expected a result of shape [2, 4], got tensor<2x1xf32>}}
  %0 = kernel.reduce %x {axes = [1]} : (tensor<2x4xf32>) -> tensor<2x1xf32> body(%a: f32) {
    kernel.yield %a : f32
  }
  return
}

// -----

func.func @search_along_two_axes(%x: tensor<2x4xf32>) {
  // expected-error @+1 {{expected one axis for argmax or argmin, got 2}}
  %0 = kernel.reduce %x {axes = [0, 1]} : (tensor<2x4xf32>) -> tensor<1x1xi64> body(%a: f32) {
    %1 = kernel.fold %a {kind = "argmax"} : (f32) -> i64
    kernel.yield %1 : i64
  }
  return
}

// -----

func.func @partner_of_a_constant(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{expected each kernel.partner to read one product, which is cut into heads}}
  %0 = kernel.gemm %x, %x {heads = [2]} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x2x2xf32> epilogue(%p: f32) {
    %one = arith.constant 1.0 : f32
    %1 = kernel.partner %one {distance = 1} : (f32) -> f32
    kernel.yield %1 : f32
  }
  return
}

// -----

func.func @partner_of_nothing(%x: tensor<4x4xf32>) {
  %0 = kernel.gemm %x, %x {heads = [2]} : (tensor<4x4xf32>, tensor<4x4xf32>) -> tensor<4x2x2xf32> epilogue(%p: f32) {
    // expected-error @+1 {{expected 1 operand (x), got 0}}
    %1 = kernel.partner {distance = 1} : () -> f32
    kernel.yield %1 : f32
  }
  return
}

// -----

func.func @region_on_a_plain_op(%x: tensor<4xf32>) {
  %0 = opf.neg %x : (tensor<4xf32>) -> tensor<4xf32>
  // expected-error @+1 {{expected 0 regions, got 1}}
  %1 = "opf.neg"(%x) ({}) : (tensor<4xf32>) -> tensor<4xf32>
  return
}

// -----

func.func @call_to_nothing() {
  // expected-error @+1 {{expected the attribute 'callee'}}
  "func.call"() : () -> ()
  return
}

// -----

func.func @outer() {
  // expected-error @+1 {{'func.func' is expected outside any function}}
  func.func @inner() { return }
  return
}
