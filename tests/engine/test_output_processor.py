"""A view of a reply so far reads as the copy that it saves."""

import itertools

import pytest

from hybridserve.engine.output_processor import ListView


@pytest.mark.parametrize("start", [0, 2, 5])
def test_a_view_reads_as_a_copy_however_the_list_grows(start):
    items = [10, 11, 12, 13, 14]
    view, copy = ListView(items, start), items[start:]
    items += [15, 16]

    assert (len(view), bool(view), list(view)) == (len(copy), bool(copy), copy)
    bounds = [None, *range(-7, 8)]
    for part in itertools.starmap(slice, itertools.product(bounds, bounds, [None, 2, -1])):
        assert view[part] == copy[part]
    assert [view[index] for index in range(-len(copy), len(copy))] == 2 * copy
    with pytest.raises(IndexError):
        view[len(copy)]
