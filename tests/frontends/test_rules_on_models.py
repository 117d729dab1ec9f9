"""A rule for a product and its neighbours matches across the reshapes that torch puts between them."""

import pytest

import opfuse

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.RMSNorm(8), nn.Linear(8, 8), nn.Linear(8, 8, bias=False)
        self.gate, self.up, self.down = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.a, self.b, self.last = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False), nn.Linear(8, 8)

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(-1, (2, 4)).transpose(1, 2)
        mixed = (heads @ heads.mT).tanh() @ heads
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        x = self.down(functional.silu(self.gate(x)) * self.up(x))
        return self.last(self.b(self.a(x))).relu()


RULES = """
rule bias_relu { match out = relu(add(matmul(x, w), b))  emit max(add(matmul(x, w), b), 0) }
rule residual  { match out = add(r, matmul(x, w))  where rank(r) == 3  emit sub(matmul(x, w), neg(r)) }
rule swiglu    { match out = mul(silu(matmul(x, g)), matmul(x, u))
                 emit mul(matmul(x, u), max(silu(matmul(x, g)), -1)) }
rule low_rank  { match out = matmul(matmul(x, a), b)  where dim(a, -1) == 2  emit matmul(x, matmul(a, b)) }
rule scores    { match out = tanh(matmul(q, k))  where rank(q) == 4  emit neg(tanh(neg(matmul(q, k)))) }
rule norm      { match out = matmul(rms_norm(x, g) {eps = e}, w)  emit neg(matmul(neg(rms_norm(x, g) {eps = e}), w)) }
"""


@pytest.mark.parametrize("dynamic", [False, True])
def test_each_rule_fires_and_keeps_the_values(compiler, dynamic):
    model, x, remarks = Block().to(compiler.device), torch.randn(3, 5, 8, device=compiler.device), []
    with torch.no_grad():
        torch.testing.assert_close(compiler(model, dynamic, rules=RULES, remarks=remarks.append)(x), model(x))
    assert [line for line in remarks if "never fired" in line] == []


def test_a_rule_that_does_not_fire_changes_nothing_and_says_why():
    rule = (
        "rule wide { match out = relu(matmul(x, w))  where (rank(x) == 2 or rank(x) == 3) and dim(w, 0) > 99  emit x }"
    )
    module, _ = opfuse.from_torch(nn.Sequential(nn.Linear(8, 8, bias=False), nn.ReLU()), [torch.ones(2, 4, 8)])
    before, remarks = str(module), []
    opfuse.Pipeline("apply-rules", rules=rule, remarks=remarks.append).run(module)
    assert str(module) == before
    assert "never fired; its nearest miss is the 'opf.relu'" in remarks[-1] and "> 99' does not hold" in remarks[-1]
