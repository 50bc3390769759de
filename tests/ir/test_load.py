import numpy as np
import onnx
import pytest
from google.protobuf import json_format, text_format

import specc
from specc.ir.names import module_path
from specc.layout.size import shape_text
from specc.passes.join.model import open_model
from specc.passes.load import load_graph
from specc.source.fingerprint import fingerprint
from tests.sharding import feeds_for, model, shard, split

LINEAR = "g (float[4,8] x) => (float[4,64] y) { y = MatMul(x, w) }"


def shapes(source, **options):
    return {name: shape_text(value.sizes) for name, value in load_graph(source, **options).values.items()}


def test_torchscripts_expand_idiom_folds_away():
    graph = load_graph(
        model("""g (float[b,s] x, float[1,s] row) => (float[b,s] y) {
            shape = Shape(x)
            rank = Shape(shape)
            ones = ConstantOfShape<value=int64[1] {1}>(rank)
            minus = Constant<value_int=-1>()
            marks = Mul(ones, minus)
            keep = Equal(shape, marks)
            target = Where(keep, ones, shape)
            y = Expand(row, target)
        }""")
    )
    assert [node.op for node in graph.nodes] == ["Expand"]
    assert shape_text(graph.outputs[0].sizes) == "[b,s]"


def test_sizes_are_computed_with_symbols():
    found = shapes(
        model(
            """g (float[b,past,8] cache, float[b,s,8] new) => (float[n,4] flat, float[1,8] last) {
                all = Concat<axis=1>(cache, new)
                flat = Reshape(all, target)
                last = Slice(new, start, end, axis)
            }""",
            target=[-1, 4],
            start=[-1],
            end=[2**63 - 1],
            axis=[1],
        )
    )
    assert (found["all"], found["flat"], found["last"]) == ("[b,past+s,8]", "[2*b*past+2*b*s,4]", "[b,min(1,s),8]")


@pytest.mark.parametrize("lengths", [{"m": 1, "n": 5}, {"m": 5, "n": 1}, {"m": 5, "n": 5}])
def test_different_symbols_are_not_taken_to_be_equal(lengths):
    source = model(
        "g (float[m,4] a, float[n,4] b) => (int64[2] shape, float[k,4] y) { y = Add(a, b) shape = Shape(y) }"
    )
    assert split(source, 2, feeds_for(source, lengths), a=[None, "d"]).collectives == {}


def test_a_data_dependent_length_survives_folding():
    source = model("g (float[6] x) => (int64[2] shape) { found = NonZero(x) shape = Shape(found) }")
    with pytest.warns(specc.SpeccWarning, match='"found" .NonZero. has no rule.* 12 B'):
        assert split(source, 2, feeds_for(source, x=[0, 1, 0, 2, 3, 0]), x=["d"]).collectives == {"AllGather": 1}


FUNCTIONS = """g (float[4,8] x) => (float[4,8] y) { h = local.Layer<slope=0.3>(x, w) y = local.Layer(h, w) }
    <domain: "local", opset_import: ["": 18]>
    Layer <slope: float = 0.1> (a, b) => (c) { p = MatMul(a, b) c = LeakyRelu<alpha: float = @slope>(p) }"""


def test_functions_are_inlined_with_their_attributes():
    sharded = shard(model(FUNCTIONS, w=(8, 8)), tp=2)
    assert sharded.collectives == {"AllReduce": 1}
    assert not sharded.ranks[0].functions


def test_a_strategy_on_a_function_is_taken_before_it_is_inlined():
    sharded = shard(model(FUNCTIONS, w=(8, 8)), spec={"devices": 8, "nodes": {"y": {"strategy": [[2, 1], [1, 4]]}}})
    assert sharded.plan.nodes["y/MatMul_0"].strategy == ((2, 1), (1, 4))
    assert sharded.collectives == {}


MERGED = """g (float[4,8] x, bool[1] cached) => (float[4,8] y) {
    y = If(cached) <
        then_branch = a () => (float[4,8] t) { h = MatMul(x, up) r = Relu(h) t = MatMul(r, down) },
        else_branch = b () => (float[4,8] t) { h = Neg(x) t = Abs(h) }>
}"""


@pytest.mark.parametrize(("value", "collectives"), [("true", {"AllReduce": 1}), ("0", {})])
@pytest.mark.filterwarnings("ignore:--tp found no")
def test_fixing_a_condition_inlines_its_branch(value, collectives):
    source = model(MERGED, up=(8, 16), down=(16, 8))
    sharded = shard(source, {"x": feeds_for(source)["x"]}, tp=2, fix={"cached": value})
    assert sharded.collectives == collectives
    assert [info.name for info in sharded.ranks[0].graph.input] == ["x"]


@pytest.mark.filterwarnings("ignore:.*has no rule")
def test_a_subgraph_gets_whole_what_it_cannot_take_split():
    source = model(MERGED, up=(8, 16), down=(16, 8))
    feeds = [feeds_for(source, cached=[flag]) for flag in (True, False)]
    assert split(source, 2, feeds, x=["d", None], up=[None, "d"]).collectives == {"AllGather": 1}


def test_every_rank_draws_the_same_random_numbers():
    source = model("g (float[4,6] x) => (float[4,6] y) { noise = RandomNormal<shape=[4,6]>() y = Add(x, noise) }")
    assert split(source, {"d": 2, "spare": 2}, x=["d", None]).collectives == {}


def test_nodes_out_of_order_are_sorted():
    source = model("g (float[4] x) => (float[4] y) { y = Neg(h) h = Abs(x) }")
    assert [node.op for node in load_graph(source).nodes] == ["Abs", "Neg"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("h = Add(x, y) y = Neg(h)", "has a cycle"),
        ("y = Neg(nothing)", 'reads "nothing", which nothing gives'),
        ("h = Neg(x)", 'nothing gives the output "y"'),
        ("[a] y = Neg(x) [b] y = Abs(x)", 'two values are named "y"'),
        ("y = Frobnicate(x)", "unknown operator"),
        ("y = other.Neg(x)", 'domain "other", which the model does not import'),
        ("s = Constant<value_ints=[3]>() y = Reshape(x, s)", "cannot reshape|not valid ONNX"),
        ("y = Concat<axis=3>(x, x)", "is not valid ONNX"),
    ],
)
def test_invalid_graphs_are_refused(body, message):
    with pytest.raises(specc.SpeccError, match=message):
        load_graph(model(f"g (float[4] x) => (float[4] y) {{ {body} }}"))


def test_a_newer_opset_is_refused():
    with pytest.raises(specc.SpeccError, match="has opset 999"):
        load_graph(model(LINEAR, 999, w=(8, 64)))


def test_binding_an_unknown_dimension_offers_the_nearest():
    with pytest.raises(specc.SpeccError, match='no input has a symbolic dimension "bach"\n  nearest: "batch"'):
        load_graph(model("g (float[batch] x) => (float[batch] y) { y = Neg(x) }"), {"bach": 2})


@pytest.mark.parametrize("write", [onnx.printer.to_text, json_format.MessageToJson, text_format.MessageToString])
def test_text_forms_are_told_by_content(tmp_path, write):
    source = model("g (float[4] x) => (float[4] y) { y = Neg(x) }")
    (tmp_path / "model").write_text(write(source))
    assert fingerprint(open_model(tmp_path / "model")) == fingerprint(open_model(source))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a whole ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<html>Not found</html>", "not an ONNX model"),
        (model(LINEAR, w=(8, 64)).SerializeToString()[:900], "cut short"),
    ],
    ids=["empty", "lfs", "html", "truncated"],
)
def test_files_that_are_no_model(tmp_path, content, message):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(specc.SpeccError, match=message):
        open_model(tmp_path / "model.onnx")


def save_external(folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model(LINEAR, w=(8, 64)), folder / "model.onnx", save_as_external_data=True, location="w.bin")
    return folder / "model.onnx"


def test_external_data_behind_the_hub_caches_links(tmp_path):
    path = save_external(tmp_path / "snapshots" / "commit" / "onnx")
    (tmp_path / "blobs").mkdir()
    path.with_name("w.bin").rename(tmp_path / "blobs" / "hash")
    path.with_name("w.bin").symlink_to("../../../blobs/hash")
    assert fingerprint(open_model(path)) == fingerprint(open_model(model(LINEAR, w=(8, 64))))


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    path = save_external(tmp_path / "model")
    data = path.with_name("w.bin")
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(specc.SpeccError, match='too short to hold tensor "w"'):
        load_graph(path)
    data.rename(tmp_path / "elsewhere")
    with pytest.raises(specc.SpeccError, match="is missing"):
        load_graph(path)
    data.symlink_to(tmp_path / "elsewhere")
    with pytest.raises(specc.SpeccError, match="leads outside"):
        load_graph(path)


def test_weights_stream_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("specc.source.constant._BLOCK_BYTES", 3 * 64 * 4)
    path = save_external(tmp_path)
    layout = [{"factors": [[2, None], [4, "a"]]}, "b"]
    spec = {"mesh": {"a": 3, "b": 2}, "tensors": {"w": layout}}
    assert specc.compile(path, tmp_path / "bundle", spec=spec, verify=True).verification


def test_the_fingerprint_tells_weights_apart():
    changed = model(LINEAR, w=np.zeros((8, 64), np.float32))
    assert fingerprint(open_model(changed)) != fingerprint(open_model(model(LINEAR, w=(8, 64))))


def test_both_exporters_give_the_same_module_path():
    script = onnx.NodeProto(name="/encoder/layer/layer.0/query/MatMul")
    dynamo = onnx.NodeProto(name="node_linear")
    scopes = "['', 'encoder', 'encoder.layer.0.query', 'linear']"
    dynamo.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=scopes)
    assert module_path(script, script.name) == module_path(dynamo, dynamo.name) == "encoder.layer.0.query"


def test_a_node_that_only_onnxruntime_accepts_is_taken():
    source = model("g (float[2,32] x) => (float[2,7,5,2] y) { y = STFT(x, step, , length) }", step=4, length=8)
    assert split(source, 2, x=["d", None]).ranks


def test_an_empty_operand_does_not_fix_the_lengths_of_a_concat():
    source = model("g (float[N,8] x) => (float[?,?] y) { y = Concat<axis=1>(x, none) }", none=(2, 0))
    assert split(source, 3, feeds_for(source, {"N": 3}), y=["d", None]).collectives == {}


def test_subgraphs_lists_each_body_before_those_inside_it():
    text = """g (bool c, float[2] x) => (float[2] y) {
        y = If(c) <
            then_branch = outer () => (float[2] a) {
                a = If(c) <
                    then_branch = first () => (float[2] p) { p = Neg(x) },
                    else_branch = second () => (float[2] q) { q = Abs(x) }>
            },
            else_branch = other () => (float[2] b) { b = Relu(x) }>
    }"""
    assert [body.name for body in load_graph(model(text)).subgraphs()] == ["outer", "first", "second", "other"]
