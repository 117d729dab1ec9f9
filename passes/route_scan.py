"""The route-scan pass."""

from dataclasses import dataclass

from opfuse.passes.base import RulePass


@dataclass(frozen=True)
class RouteScan(RulePass):
    """Sends cumsum and cumprod to kernel.scan, sort and topk to kernel.sort, and sample to kernel.sample."""

    name = "route-scan"
    RULES = ("route_scan.rules",)
