// Attention over packed sequences and over pages, with and without draft trees.
!q = tensor<5x2x16xf32>
!k = tensor<9x1x16xf32>
!pool = tensor<3x16x1x16xf32>
func.func @main(%q: !q, %k: !k, %v: !k, %k_pool: !pool, %v_pool: !pool, %q_starts: tensor<3xi32>,
    %k_starts: tensor<3xi32>, %page_table: tensor<2x2xi32>, %kv_lens: tensor<2xi32>, %parents: tensor<5xi32>) -> (!q,
    tensor<5x2xf32>, !q, !q, !q) {
  %packed, %lse = opf.varlen_attention %q, %k, %v, %q_starts, %k_starts {causal = "bottom_right"}
    : (!q, !k, !k, tensor<3xi32>, tensor<3xi32>) -> (!q, tensor<5x2xf32>)
  %packed_tree = opf.varlen_attention %q, %k, %v, %q_starts, %k_starts, %parents
    : (!q, !k, !k, tensor<3xi32>, tensor<3xi32>, tensor<5xi32>) -> !q
  %paged = opf.paged_attention %q, %k_pool, %v_pool, %q_starts, %page_table, %kv_lens {causal = "bottom_right", window = 6}
    : (!q, !pool, !pool, tensor<3xi32>, tensor<2x2xi32>, tensor<2xi32>) -> !q
  %paged_tree = opf.paged_attention %q, %k_pool, %v_pool, %q_starts, %page_table, %kv_lens, %parents {rope_theta = 100.0}
    : (!q, !pool, !pool, tensor<3xi32>, tensor<2x2xi32>, tensor<2xi32>, tensor<5xi32>) -> !q
  return %packed, %lse, %packed_tree, %paged, %paged_tree : !q, tensor<5x2xf32>, !q, !q, !q
}
