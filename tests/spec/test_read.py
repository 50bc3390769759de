import json
import re
from pathlib import Path

import numpy as np
import pytest
import yaml
from google.protobuf import json_format, text_format

from specc.errors import SpeccError, SpeccWarning, UsageError
from specc.schemas import spec_pb2 as pb
from specc.spec import limits
from specc.spec.text.read import read_spec
from specc.spec.text.units import parse_bytes
from tests.spec.helpers import placeless

EVERYTHING = """\
format: 1
mesh: {tp: 4, dp: 2}
devices: 8
dims: {past: 0}
fix: {cache: true, scale: [0.5, 2]}
tensors:
  x: [[dp, tp], null, "?"]
  权重: [{factors: [[3, null], [null, tp], [[batch, 2, 4], null]]}, {axis: tp, major: 2}, {stride: 2, size: 4}]
nodes:
  "*.query":
    column: [dp, {axis: tp, minor: 2}]
    stage: 0
  product: {strategy: [[1, 1], [1, 8], []], out_strategy: [[8, 1]]}
  sum: {inputs: [[dp], []], outputs: [[null]], row: tp}
"""
MESSAGE = text_format.Parse(
    """
    format: 1 mesh {name: "tp" size: 4} mesh {name: "dp" size: 2} devices: 8 dims {name: "past" size: 0}
    fix {name: "cache" value: "true"} fix {name: "scale" value: "[0.5, 2]"}
    tensors {pattern: "x" layout {dims {factors {axes {name: "dp"} axes {name: "tp"}}} dims {} dims {open: true}}}
    tensors {pattern: "权重" layout {
      dims {factors {size: 3} factors {axes {name: "tp"}} factors {size: 8 symbols: "batch"}}
      dims {factors {axes {name: "tp" major: 2}}} dims {factors {axes {stride: 2 size: 4}}}}}
    nodes {pattern: "*.query" column {name: "dp"} column {name: "tp" minor: 2} stage: 0}
    nodes {pattern: "product" strategy {operands {pieces: [1, 1]} operands {pieces: [1, 8]} operands {}}
           out_strategy {operands {pieces: [8, 1]}}}
    nodes {pattern: "sum" row {name: "tp"} inputs {layouts {dims {factors {axes {name: "dp"}}}} layouts {}}
           outputs {layouts {dims {}}}}
    """,
    pb.Spec(),
)
DATA = yaml.safe_load(EVERYTHING)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        (tmp_path / "spec.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_spec("spec.yaml")

    return read


SAME = {
    "yaml": EVERYTHING,
    "bom": EVERYTHING.encode("utf-8-sig"),
    "crlf": EVERYTHING.replace("\n", "\r\n"),
    "cr": EVERYTHING.replace("\n", "\r"),
    "utf-16": EVERYTHING.encode("utf-16"),
    "utf-16 without a mark": EVERYTHING.encode("utf-16-be"),
    "None": EVERYTHING.replace("null", "None"),
    "None in quotes, as in MindSpore": EVERYTHING.replace("null", '"None"'),
    "tilde": EVERYTHING.replace("null", "~"),
    "quoted numbers": EVERYTHING.replace("4", '"4"').replace("8", "'8'"),
    "whole floats": EVERYTHING.replace("8", "8.0"),
    "tuples in quotes": EVERYTHING.replace("[[1, 1], [1, 8], []]", '"((1,1),(1,8),())"'),
    "bare tuples": EVERYTHING.replace("[[1, 1], [1, 8], []]", "((1,1),(1,8),())").replace("[[8, 1]]", "((8, 1),)"),
    "tabs between words": EVERYTHING.replace(": ", ":\t"),
    "document markers": f"---\n{EVERYTHING}...\n---\n",
    "anchors": EVERYTHING.replace("stage: 0", "<<: {stage: 0, column: tp}")
    .replace("[[dp, tp],", "[[dp, &t tp],")
    .replace("row: tp", "row: *t"),
    "block style": yaml.safe_dump(DATA, sort_keys=False),
    "json": json.dumps(DATA),
    "json with tabs": json.dumps(DATA, indent="\t", ensure_ascii=False).encode("utf-16"),
    "json with a trailing comma": json.dumps(DATA)[:-1] + ",}",
    "python's repr": repr(DATA),
    "the message's json": json_format.MessageToJson(MESSAGE),
    "the message's json with its field names": json_format.MessageToJson(MESSAGE, preserving_proto_field_name=True),
}


@pytest.mark.parametrize("form", SAME)
def test_every_way_to_save_a_spec_reads_the_same(read, form):
    assert placeless(read(SAME[form])) == MESSAGE


def test_mappings_and_messages_are_read_and_left_alone():
    assert placeless(read_spec(DATA)) == MESSAGE
    assert [tensor.place for tensor in read_spec(MESSAGE).tensors] == ["spec", "spec"]
    assert placeless(MESSAGE) == MESSAGE
    spec = read_spec({"devices": np.int64(2), "nodes": {"a": {"strategy": (np.array([2, 1]), (1,))}}})
    assert spec.devices == 2
    assert [list(operand.pieces) for operand in spec.nodes[0].strategy.operands] == [[2, 1], [1]]


def test_annotations_know_their_lines(read):
    spec = read(EVERYTHING)
    assert [one.place for one in (*spec.tensors, *spec.nodes)] == [f"spec.yaml:{n}" for n in (7, 8, 10, 13, 14)]
    assert read('{\n"tensors": {\n\n"x":\n [null]}}').tensors[0].place == "spec.yaml:4"


def test_names_that_yaml_would_convert_stay_text(read):
    spec = read("mesh: {no: 2, on: 010}\ntensors: {1.10: [no], 0x1F: [on], 2024-01-01: []}")
    assert [(axis.name, axis.size) for axis in spec.mesh] == [("no", 2), ("on", 10)]
    assert [tensor.pattern for tensor in spec.tensors] == ["1.10", "0x1F", "2024-01-01"]
    assert read(json.dumps({"tensors": {"😀" * 600: []}})).tensors[0].pattern == "😀" * 600


def test_empty_sections_and_files_say_nothing(read):
    assert read("mesh:\nnodes:\n  # a: {row: tp}\ntensors: []\n") == pb.Spec(format=1)
    with pytest.warns(SpeccWarning, match="the spec is empty"):
        assert read("") == pb.Spec(format=1)


def test_cuts_are_left_for_the_matcher_to_judge(read):
    assert list(read("nodes: {a: {strategy: [[0, -1]]}}").nodes[0].strategy.operands[0].pieces) == [0, -1]


BAD = [
    ("```yaml\ndevices: 2\n```", "spec.yaml:1", "Markdown fence"),
    ('{\n  // two\n  "devices": 2\n}', "spec.yaml:2", "a comment starts with #"),
    ("format:\xa01\nmesh:\n  tp: 2", "spec.yaml:1", "ASCII spaces"),
    ("mesh:\n\ttp: 2", "spec.yaml:2", "indent with spaces"),
    ("nodes:\n  *.query: {column: tp}", "spec.yaml:2", "put quotes round a pattern"),
    ("nodes:\n  *query : {column: tp}", "spec.yaml:2", "put quotes round a pattern"),
    ("nodes:\n  [ab]: {column: tp}", "spec.yaml:2", "put quotes round a pattern"),
    ("tensors: {x: [?, tp]}", "spec.yaml:1", "question mark"),
    ("tensors: {x: [tp, ?]}", "spec.yaml:1", "question mark"),
    ("mesh: {tp:2}", "spec.yaml:1", "space after the colon"),
    ("devices: 2\nmesh: {tp: 2", "spec.yaml:2", "not YAML or JSON"),
    ("devices: 2\ntensor: {}", "spec.yaml:2", 'nearest: "tensors"'),
    ("nodes:\n  a: {colum: tp}", "spec.yaml:2", 'nearest: "column"'),
    ("mesh:\n  tp: 2\n  tp: 4", "spec.yaml:3", "first given at spec.yaml:2"),
    ('{"devices": 2,\n"devices": 2}', "spec.yaml:2", "given twice"),
    ("devices: 2\n---\ndevices: 4", "spec.yaml:3", "second document"),
    ("format: 2\nnew_key: 1", "spec.yaml:1", "upgrade specc"),
    ("devices: true", "spec.yaml:1", "whole number"),
    ("devices: 2.5", "spec.yaml:1", "whole number"),
    ("mesh: {tp: 0}", "spec.yaml:1", "at least 1"),
    ("mesh: [2, 4]", "spec.yaml:1", "a mapping such as {dp: 2, tp: 4}"),
    ("mesh: {None: 2}", "spec.yaml", "cannot be called"),
    ("dims: {batch: 99999999999}", "spec.yaml:1", "at most"),
    ("fix: {cache: maybe}", "spec.yaml", "a number, true, false"),
    ("tensors: {x: tp}", "spec.yaml:1", "a list such as"),
    ("tensors: {x: [2, 1]}", "spec.yaml:1", "`strategy`"),
    ("tensors: {x: {column: tp}}", "spec.yaml:1", "belongs under `nodes`"),
    ("tensors: {x: [{factors: [[null, tp], [null, null]]}]}", "spec.yaml:1", "only one can take what remains"),
    ("tensors: {x: [{factors: [3, 4]}]}", "spec.yaml:1", "pair of size and split"),
    ("tensors: {x: [{axis: tp, major: 2, minor: 2}]}", "spec.yaml:1", "none of"),
    ("tensors: {x: [{stride: 2}]}", "spec.yaml:1", "none of"),
    ("nodes: {a: {strategy: [2, 1]}}", "spec.yaml:1", "[[2, 1]]"),
    ('nodes: {a: {strategy: "((1,1),(1,8)"}}', "spec.yaml:1", "balanced tuples"),
    ("nodes: {a: {}}", "spec.yaml:1", "has no annotation"),
    ('{"mesh": [{"name": "tp", "sise": 2}]}', "spec.yaml:1", "sise"),
    ('{"mesh": [{"name": "tp", "size": 2}, {"name": "tp", "size": 2}]}', "spec.yaml", "twice"),
    ("devices: !!python/object/apply:os.getpid []", "spec.yaml:1", "no YAML tags"),
    (b"devices: 2\n# caf\xe9", "spec.yaml:2", "save it as UTF-8"),
    ('{"tensors": {"\\ud800": []}}', "spec.yaml", "invalid Unicode"),
    ("devices: 2\x01", "spec.yaml", "control characters"),
    ("- 1", "spec.yaml:1", "a mapping"),
    ("devices: 4097", "spec.yaml", "4096 ranks"),
    ("mesh: {dp: 64, tp: 65}", "spec.yaml", "4096 ranks"),
]


@pytest.mark.parametrize(("content", "place", "cause"), BAD)
def test_a_mistake_is_named_with_its_place(read, content, place, cause):
    with pytest.raises(SpeccError) as caught:
        read(content)
    assert [fault.place for fault in caught.value.faults] == [place]
    assert cause in str(caught.value)


def test_independent_errors_come_together(read):
    with pytest.raises(SpeccError) as caught:
        read("mesh: {tp: x}\nnode: 1\ntensors:\n  a: 1\n  b: [{stride: 1}]\nnodes:\n  c:\n    rows: tp\n    stage: -1")
    assert sorted(fault.place for fault in caught.value.faults) == [f"spec.yaml:{n}" for n in (1, 2, 4, 5, 8, 9)]


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(20))
PAST_A_LIMIT = {
    "MiB": "#" * (limits.MOST_BYTES + 1),
    "values": LAUGHS,
    "nests": "[" * 100_000,
    "nests more": "[" * 500 + "]" * 500,
    "deep": "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)),
}


@pytest.mark.parametrize("word", PAST_A_LIMIT)
def test_a_spec_past_a_limit_is_refused(read, word):
    with pytest.raises(SpeccError, match=f"{word}.*which is the limit"):
        read(PAST_A_LIMIT[word])


def test_the_rank_limit_is_inclusive(read):
    assert read("devices: 4096").devices == 4096


def test_a_spec_cannot_contain_itself(read):
    with pytest.raises(SpeccError, match="nests"):
        read("nodes: &a {b: *a}")
    loop = {}
    loop["nodes"] = loop
    with pytest.raises(SpeccError, match="nests"):
        read_spec(loop)


def test_what_is_no_spec_file(tmp_path):
    for path in (tmp_path, tmp_path / "missing.yaml"):
        with pytest.raises(SpeccError, match="cannot read the spec"):
            read_spec(path)
    with pytest.raises(UsageError):
        read_spec(3)


@pytest.mark.parametrize(
    ("amount", "count"),
    [
        ("8GB", 8 * 10**9),
        ("8GiB", 8 << 30),
        (" 1.5 mib", 3 << 19),
        ("2k", 2000),
        ("1024", 1024),
        (1024, 1024),
        (8e9, 8e9),
    ],
)
def test_amounts_of_memory(amount, count):
    assert parse_bytes(amount) == count


@pytest.mark.parametrize("amount", ["", "GB", "8 gigs", "1,5GB", "-1GB", "0", "8iB", 0, True, float("nan")])
def test_what_is_no_amount_of_memory(amount):
    with pytest.raises(UsageError, match="8GiB"):
        parse_bytes(amount)


def test_the_manuals_examples_are_valid(read):
    manual = (Path(__file__).parents[2] / "docs" / "spec.md").read_text(encoding="utf-8")
    assert [len(read(example).nodes) for example in re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)] == [2, 2]
