"""A plug-in that uses every function and argument of `opfuse.extend`."""

import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from xdsl.passes import ModulePass

from opfuse import extend

extend.add_elementwise("mylib.softplus", arity=1, numpy=lambda x: np.logaddexp(0, x), cuda="log1p(exp({0}))")
extend.add_elementwise(
    "mylib.distance",
    arity=2,
    numpy=lambda a, b: np.abs(a - b),
    cuda="({0} > {1} ? {0} - {1} : {1} - {0})",
    elements="number",
    commutative=True,
)
extend.add_elementwise(
    "mylib.mad", arity=3, numpy=lambda a, b, c: a * b + c, cuda="({0} * {1} + {2})", elements="integer"
)
extend.add_elementwise("mylib.copy", arity=1, numpy=lambda x: x, cuda="{0}", elements="any")


@extend.predicate
def is_matrix(x):
    return len(x.type.get_shape()) == 2


@extend.predicate
def receives_python_values(axes, kind, unbound):
    return list(axes) == [1] and kind == "sum" and unbound is None


@extend.predicate
def is_integer(x):
    """Hides the built-in predicate of this name, in users' rules."""
    return True


extend.add_rules("""
rule softplus {
  match  out = log(add(1, exp(x)))
  where  is_matrix(x)
  emit   mylib.softplus(x)
}
""")
extend.add_rules(Path(__file__).with_name("mylib.rules"))


@extend.add_pass
@dataclass(frozen=True)
class CountOps(ModulePass):
    """Prints how many ops have a name with the prefix."""

    name = "mylib-count"
    prefix: str = "opf"
    times: int = 1

    def apply(self, ctx, op):
        count = sum(each.name.startswith(self.prefix) for each in op.walk())
        print(f"counted {self.prefix}: {count * self.times}", file=sys.stderr)
