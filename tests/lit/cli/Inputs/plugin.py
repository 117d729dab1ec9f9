from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import StringAttr
from xdsl.passes import ModulePass

from opfuse import extend

extend.add_elementwise("mylib.softplus", arity=1, numpy=lambda x: np.logaddexp(0, x), cuda="log1p(exp({0}))")


@extend.predicate
def is_matrix(x):
    return len(x.type.get_shape()) == 2


extend.add_rules("""
rule softplus {
  match  out = log(add(1, exp(x)))
  where  is_matrix(x)
  emit   mylib.softplus(x)
}
""")


@extend.add_pass
@dataclass(frozen=True)
class Sign(ModulePass):
    """Signs the module."""

    name = "sign"
    by: str = "nobody"

    def apply(self, ctx, op):
        op.attributes["mylib.signed"] = StringAttr(self.by)
