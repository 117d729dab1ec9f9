"""Serves three sequences from a paged cache: prefill, decode, and a draft tree. It runs on the GPU if there is one.

Each step appends to the cache and attends in one call, and is checked against dense attention in NumPy.
"""

import numpy as np

import opfuse

STEP = """
!pool = tensor<8x16x2x64xf16>
!slots = tensor<128x2x64xf16>
!q = tensor<?x6x64xf16>
!new = tensor<?x2x64xf16>
!ints = tensor<?xi32>
!table = tensor<?x?xi32>

func.func private @append(%pool: !pool, %at: !ints, %new: !new) -> !pool {
  %0 = opf.reshape %pool : (!pool) -> !slots
  %1 = opf.put %0, %at, %new {axis = 0} : (!slots, !ints, !new) -> !slots
  %2 = opf.reshape %1 : (!slots) -> !pool
  return %2 : !pool
}

func.func @main(%keys: !pool {opf.donate}, %values: !pool {opf.donate}, %table: !table, %lengths: !ints,
                %q: !q, %k: !new, %v: !new, %at: !ints, %starts: !ints, %parents: !ints) -> !q {
  %0 = func.call @append(%keys, %at, %k) : (!pool, !ints, !new) -> !pool
  %1 = func.call @append(%values, %at, %v) : (!pool, !ints, !new) -> !pool
  %2 = opf.paged_attention %q, %0, %1, %starts, %table, %lengths, %parents
      : (!q, !pool, !pool, !ints, !table, !ints, !ints) -> !q
  return %2 : !q
}
"""
PAGE, GROUP = 16, 3
TABLE = np.array([[5, 0, 3], [7, 2, -1], [1, -1, -1]], np.int32)


def chain(tokens):
    """Ordinary causal attention is a tree in which each token's parent is the one before."""
    return list(range(-1, tokens - 1))


def dense_attention(q, keys, values):
    scores = np.einsum("hd,thd->ht", q, np.repeat(keys, GROUP, 1), dtype=float) / 8
    weights = np.exp(scores - scores.max(1, keepdims=True))
    return np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), np.repeat(values, GROUP, 1))


class Server:
    def __init__(self):
        self.program, self.random = opfuse.compile(STEP), np.random.default_rng(0)
        self.pools = [np.full((8, PAGE, 2, 64), np.nan, np.float16) for _ in "kv"]
        self.histories = [[] for _ in TABLE]  # each sequence's keys and values, for the check

    def step(self, name, trees):
        """Takes the parents of each sequence's new tokens."""
        places = [(row, len(self.histories[row]) + i) for row, tree in enumerate(trees) for i in range(len(tree))]
        at = [TABLE[row, place // PAGE] * PAGE + place % PAGE for row, place in places]
        q, k, v = (self.random.standard_normal((len(at), heads, 64)).astype(np.float16) for heads in (6, 2, 2))
        starts = np.cumsum([0, *map(len, trees)]).tolist()
        lengths = [len(history) + len(tree) for history, tree in zip(self.histories, trees, strict=True)]
        parents = [parent for tree in trees for parent in tree]
        out = self.program(*self.pools, TABLE, lengths, q, k, v, at, starts, parents)

        expected = []
        for history, tree, start in zip(self.histories, trees, starts, strict=False):
            paths = {-1: list(history)}
            for node, parent in enumerate(tree):
                paths[node] = [*paths[parent], (k[start + node], v[start + node])]
                expected.append(dense_attention(q[start + node], *zip(*paths[node], strict=True)))
                history.append(paths[node][-1])
        error = np.linalg.norm(out - expected) / np.linalg.norm(expected)
        print(f"{name} on {self.program.target}: {len(at)} tokens, relative error {error:.1g}")
        assert error < 4e-3


if __name__ == "__main__":
    server = Server()
    server.step("prefill", [chain(33), chain(15), []])
    server.step("decode beside a prefill", [chain(1), chain(1), chain(7)])
    server.step("decode", [chain(1)] * 3)
    server.step("draft trees", [[-1, 0, 0, 1, 1, 2], [-1, -1, 0], chain(2)])
