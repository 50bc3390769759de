"""Whatever the reader is given, it refuses it with a SpeccError or gives a spec that survives being written."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from specc.errors import SpeccError
from specc.spec.text.read import read_spec
from specc.spec.text.write import to_shorthand, to_yaml
from specc.spec.validate import NODE_KEYS
from tests.spec.helpers import placeless, spec_from
from tests.spec.test_read import SAME

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)

KEYS = ["mesh", "dims", "fix", "tensors", "nodes", "devices", "format", "name", "pattern", "layout", "priority", "open"]
words = st.sampled_from(
    [*KEYS, *NODE_KEYS, "factors", "axis", "major", "stride", "size", "tp", "?", "((1,),)", "\ud800"]
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.integers(0, 4) | st.floats() | st.text(max_size=3) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
    max_leaves=8,
)

names = st.text(min_size=1, max_size=6) | st.sampled_from(["no", "<<", "1", "a: b", "strategy: (1)", "x" * 1100, "*"])
sizes = st.integers(1, 4)
axis_names = names.map("a{}".format) | st.sampled_from(["no", "on", "true", "y"])
axis = axis_names | st.fixed_dictionaries({"axis": axis_names, "minor": sizes})
axes = st.lists(axis | st.fixed_dictionaries({"stride": sizes, "size": sizes}), min_size=1, max_size=2)
factors = st.lists(st.tuples(sizes | axis_names | st.tuples(sizes, axis_names), st.none() | axes), max_size=2)
dimension = st.none() | st.just("?") | axes | st.fixed_dictionaries({"factors": factors, "open": st.booleans()})
layout = st.lists(dimension, max_size=2)
node = st.fixed_dictionaries(
    {"stage": st.integers(0, 2)},
    optional={"row": axes, "outputs": st.lists(layout, max_size=2), "strategy": st.lists(st.lists(sizes, max_size=2))}
    | {"priority": sizes},
)
valid = st.fixed_dictionaries(
    {
        "mesh": st.dictionaries(axis_names, sizes, max_size=2),
        "fix": st.dictionaries(
            names, st.booleans() | st.lists(st.floats(allow_nan=False, allow_infinity=False)), max_size=1
        ),
        "tensors": st.dictionaries(
            names, layout | st.fixed_dictionaries({"layout": layout, "priority": sizes}), max_size=2
        ),
        "nodes": st.dictionaries(names, node | st.lists(node, min_size=1, max_size=2), max_size=2),
    }
)


def refused_or_stable(read, content):
    try:
        spec = read(content)
    except SpeccError as error:
        assert all(fault.place for fault in error.faults)
    else:
        assert to_shorthand(spec_from(to_yaml(spec))) == to_shorthand(spec)


@seeded
@given(valid)
def test_a_written_spec_reads_back_equal(data):
    spec = read_spec(data)
    assert placeless(spec_from(to_yaml(spec))) == placeless(spec)


@seeded
@given(st.dictionaries(st.sampled_from(KEYS[:7]), anything | st.dictionaries(words, anything), max_size=2))
@example({"tensors": {"\ud800": []}})
@example({"tensors": [{"pattern": "x"}, 3]})
@example({"devices": 10**5000})
@example({"fix": {"x": "1e999"}})
def test_any_mapping(data):
    refused_or_stable(read_spec, data)


@seeded
@given(st.sampled_from(list(SAME.values())), st.randoms(use_true_random=False), st.integers(1, 3))
def test_damaged_files(content, random, edits):
    data = bytearray(content.encode() if isinstance(content, str) else content)
    for _ in range(edits):
        start = random.randrange(len(data))
        data[start : start + random.randrange(4)] = bytes([random.choice(b"[]{}:,*&!?-0 \n\t\"'#\\\0\xffa")])
    refused_or_stable(spec_from, bytes(data))
