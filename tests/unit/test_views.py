"""The planner's index arithmetic, against NumPy's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from opfuse.backends.base.views import View, contiguous_strides, merge_axes
from opfuse.support.elements import I64

quick = settings(derandomize=True, max_examples=300, deadline=None, database=None)
bounds = st.none() | st.integers(-5, 5)


def read(view):
    """The positions in its buffer that a view covers."""
    places = sum(at * stride for at, stride in zip(np.indices(view.shape), view.strides, strict=True))
    return np.broadcast_to(view.offset + places, view.shape)


@st.composite
def views(draw):
    shape = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 4, 6]), min_size=1, max_size=4)))
    view, array = View(0, I64, shape, contiguous_strides(shape)), np.arange(np.prod(shape)).reshape(shape)
    for _ in range(draw(st.integers(0, 3))):
        order, axis = draw(st.permutations(range(array.ndim))), draw(st.integers(0, array.ndim - 1))
        part = slice(draw(bounds), draw(bounds), draw(st.sampled_from([1, 2, -1])))
        view, array = draw(
            st.sampled_from(
                [
                    (view.permuted(order), array.transpose(order)),
                    (view.sliced(axis, part), array[(slice(None),) * axis + (part,)]),
                    (view.broadcast((2, *view.shape)), np.broadcast_to(array, (2, *array.shape))),
                ]
            )
        )
    return view, array


@quick
@given(views())
def test_views_and_merged_axes_cover_what_numpy_does(pair):
    view, array = pair
    assert np.array_equal(read(view), array)
    assert np.array_equal(read(merge_axes([view], 0, array.ndim)[0]).ravel(), array.ravel())


@quick
@given(views(), st.data())
def test_a_reshape_is_a_view_exactly_when_numpys_is(pair, data):
    view, array = pair
    first = data.draw(st.sampled_from([size for size in range(1, 13) if array.size % size == 0]))
    shape = data.draw(st.permutations([first, 1, array.size // first]))
    reshaped = view.reshaped(shape)
    assert (reshaped is not None) == (array.size == 0 or np.shares_memory(array.reshape(shape), array))
    assert reshaped is None or np.array_equal(read(reshaped), array.reshape(shape))
