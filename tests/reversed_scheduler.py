"""A GEMM tile scheduler from outside the package, to show that the main loops and epilogues work with any."""

from dataclasses import replace

from opfuse.backends.cuda.kernels.gemm import scheduler

SOURCE = """
template <class Base> struct Reversed : Base {
  using Base::Base;
  DEV GemmWorkTile tile() const { return this->locate(this->count() - 1 - this->index()); }
  DEV GemmWorkTile tile_or_any() const { return this->locate(this->is_done() ? 0 : this->count() - 1 - this->index()); }
};
"""


def reverse_the_tiles(monkeypatch, is_ragged=False):
    """Makes the GEMMs planned from now on go from their last tile to their first. Returns a list that gains each."""
    in_order, made = scheduler._scheduler, []

    def reversed_scheduler(*arguments):
        base = in_order(*arguments)
        made.append(replace(base, instance=f"Reversed<{base.instance}>", source=SOURCE, is_ragged=is_ragged))
        return made[-1]

    monkeypatch.setattr(scheduler, "_scheduler", reversed_scheduler)
    return made
