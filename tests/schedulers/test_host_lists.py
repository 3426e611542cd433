import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcdl import api
from hpcdl.base.errors import InputError
from hpcdl.base.hostlist import expand_node_list

SPANS = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 3)), min_size=1, max_size=3)


@given(st.lists(st.lists(SPANS, max_size=3), min_size=1, max_size=3))
def test_the_limit_is_on_exactly_the_names_that_there_would_be(groups):
    def ranges(spans):
        return "[" + ",".join(f"{first}-{first + more}" for first, more in spans) + "]x"

    text = ",".join("n" + "".join(map(ranges, group)) for group in groups)
    names = expand_node_list(text)
    assert expand_node_list(text, limit=len(names)) == names
    with pytest.raises(InputError, match="the limit"):
        expand_node_list(text, limit=len(names) - 1)


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        (["r[0-9999]n[0-9999]c[0-999999999]"], "more than 10,000 hosts"),
        (["a[1-6000]", "b[1-6000]"], "more than 10,000 hosts"),
        (["a[0-999999999]b[2-1]"], "runs backwards"),
    ],
)
def test_a_mistyped_range_is_refused_before_it_is_expanded(exclude, message):
    with pytest.raises(InputError, match=message):
        api.dry_run(api.Request(command=["true"], scheduler="slurm", exclude=exclude))
