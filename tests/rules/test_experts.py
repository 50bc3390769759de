"""A mixture of experts costs one AllReduce, sliced or dealt out, however it is spelt."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import specc
from tests.sharding import feeds_for, model, shard, values

pytestmark = pytest.mark.filterwarnings("error::specc.SpeccWarning", "ignore:.*would divide them")

E, H, F = 4, 32, 64
X = f"(float[N,{H}] x) => (float[N,{H}] y)"
ROUTE = "logits = MatMul(x, router)  p = Softmax(logits)  shares, chosen = TopK(p, two)"
SHARED = "su = MatMul(x, shared_up)  sa = Relu(su)  sd = MatMul(sa, shared_down)  r = Add(x, sd)  y = Add(r, routed)"
COMMON = {"router": (H, E), "two": [2], "one": [1], "last": [-1], "shared_up": (H, F), "shared_down": (F, H)}


def mixture(body, **weights):
    source = model(f"g {X} {{ {body} {SHARED} }}", **COMMON, **weights)
    read = {name for node in source.graph.node for name in node.input}
    used = [tensor for tensor in source.graph.initializer if tensor.name in read]
    del source.graph.initializer[:]
    source.graph.initializer.extend(used)
    return source


def looped(add="t{e} = ScatterND(zeros, at{e}, part{e})  total{next} = Add(total{e}, t{e})"):
    lines, weights = [ROUTE, "shape = Shape(x)  zeros = ConstantOfShape(shape)  total0 = Identity(zeros)"], {}
    for e in range(E):
        lines.append(
            f"""hit{e} = Equal(chosen, number{e})  nz{e} = NonZero(hit{e})  places{e} = Transpose(nz{e})
            at{e} = Slice(places{e}, start, one, one)  rows{e} = GatherND(x, at{e})
            u{e} = MatMul(rows{e}, up{e})  a{e} = Tanh(u{e})  d{e} = Gemm<transB=1>(a{e}, down{e}, bias{e})
            share{e} = GatherND(shares, places{e})  count{e} = Shape(at{e})
            column{e} = Reshape<allowzero=1>(share{e}, count{e})
            part{e} = Mul(d{e}, column{e})  {add.format(e=e, next=e + 1)}"""
        )
        weights |= {f"number{e}": e, f"up{e}": (H, F), f"down{e}": (H, F), f"bias{e}": (H,)}
    return mixture(f"{' '.join(lines)} routed = Identity(total{E})", start=[0], **weights)


def picked():
    """As transformers 5 exports them, with biases."""
    body = f"""{ROUTE} numbers = Reshape(chosen, last)  at = Unsqueeze(numbers, last)
        wide = Unsqueeze(x, one)  both = Expand(wide, twice)  rows = Reshape(both, columns)
        w1 = GatherND(up, at)  b1 = Gather(up_bias, numbers)  m = MatMul(w1, rows)  s = Squeeze(m, last)  u = Add(s, b1)
        g, v = Split<axis=1, num_outputs=2>(u)  o = Sigmoid(g)  a = Mul(o, v)  c = Unsqueeze(a, last)
        w2 = GatherND(down, at)  d = MatMul(w2, c)  e = Squeeze(d, last)
        b2 = Gather(down_bias, numbers)  f = Add(e, b2)
        slots = Reshape(f, by_slot)  factor = Unsqueeze(shares, last)  parts = Mul(slots, factor)
        routed = ReduceSum<keepdims=0>(parts, one)"""
    shapes = {"twice": [1, 2, 1], "columns": [-1, H, 1], "by_slot": [-1, 2, H]}
    return mixture(body, up=(E, 2 * F, H), up_bias=(E, 2 * F), down=(E, H, F), down_bias=(E, H), **shapes)


def picked_by_slot():
    """The tokens and their slots are two dimensions, and the tokens broadcast over the slots."""
    body = f"""{ROUTE} w1 = Gather(up, chosen)  w2 = Gather(down, chosen)  rows = Unsqueeze(x, middle)
        u = MatMul(rows, w1)  a = Tanh(u)  d = MatMul(a, w2)  factor = Unsqueeze(shares, ends)  parts = Mul(d, factor)
        routed = ReduceSum<keepdims=0>(parts, middle)"""
    return mixture(body, up=(E, H, F), down=(E, F, H), middle=[1, 2], ends=[2, 3])


def picked_in_int8():
    body = f"""{ROUTE} rows = Unsqueeze(x, middle)  q1 = Gather(up, chosen)  c1 = Cast<to=1>(q1)
        s1 = Gather(scales, chosen)  w1 = Mul(c1, s1)  u = MatMul(rows, w1)  a = Tanh(u)
        q2 = Gather(down, chosen)  c2 = Cast<to=1>(q2)
        w2 = Mul(c2, tenth)  d = MatMul(a, w2)  factor = Unsqueeze(shares, ends)  parts = Mul(d, factor)
        routed = ReduceSum<keepdims=0>(parts, middle)"""
    weights = {"up": values((E, H, F), np.int8), "down": values((E, F, H), np.int8), "scales": (E, 1, F)}
    return mixture(body, middle=[1, 2], ends=[2, 3], tenth=np.float32(0.1), **weights)


def fused(attributes, operands, op="MoE", **weights):
    call = f"routed = com.microsoft.{op}<k=2, {attributes}>(x, logits, {operands})"
    return mixture(f"logits = MatMul(x, router)  p = Softmax(logits)  {call}", **weights)


def quantized(attributes, more="", blocks=(), zero_points=False):
    bytes_ = lambda *shape: np.random.default_rng(len(shape)).integers(0, 256, shape, np.uint8)  # noqa: E731
    weights = {"w1": bytes_(E, 2 * F, H // 2), "w2": bytes_(E, H, F // 2), "b1": (E, 2 * F), "b2": (E, H)}
    first, second = ([length // size for size in blocks] for length in (H, F))
    weights |= {"s1": np.abs(values((E, 2 * F, *first))) / 20, "s2": np.abs(values((E, H, *second))) / 20}
    if zero_points:
        weights |= {"z1": bytes_(E, 2 * F, first[0] // 2), "z2": bytes_(E, H, second[0] // 2)}
        more = ", , , , z1, z2"
    return fused(f"{GATED}, {attributes}", f"w1, s1, b1, w2, s2, b2{more}", "QMoE", **weights)


GATED = 'activation_type="swiglu", swiglu_fusion=1, activation_alpha=1.7, swiglu_limit=7.0'
PLAIN = {"w1": (E, F, H), "b1": (E, F), "w2": (E, H, F), "b2": (E, H)}
SPELLINGS = {
    "looped": looped,
    "scattered": lambda: looped('total{next} = ScatterND<reduction="add">(total{e}, at{e}, part{e})'),
    "picked": picked,
    "picked by slot": picked_by_slot,
    "picked in int8": picked_in_int8,
    "MoE": lambda: fused('activation_type="relu"', "w1, b1, w2, b2", **PLAIN),
    "MoE, gated": lambda: fused(
        f"{GATED}, normalize_routing_weights=1", "w1, b1, w2, b2", **PLAIN | {"w1": (E, 2 * F, H), "b1": (E, 2 * F)}
    ),
    "QMoE": lambda: quantized("normalize_routing_weights=1"),
    "QMoE, blocks": lambda: quantized("normalize_routing_weights=1, block_size=16", blocks=(16,)),
    "QMoE, zero points": lambda: quantized(
        "normalize_routing_weights=1, block_size=16", blocks=(16,), zero_points=True
    ),
    "QMoE, own shares": lambda: quantized("normalize_routing_weights=0", ", , , , , , , p"),
}


def tokens(source):
    """With one token, some ranks get none."""
    return [feeds_for(source, {"N": count}) for count in (1, 9)]


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_block_with_a_shared_expert_costs_one_all_reduce(name, expert_parallel):
    source = SPELLINGS[name]()
    sharded = shard(source, tokens(source), tp=2, expert_parallel=expert_parallel)
    assert sharded.collectives == {"AllReduce": 1}
    assert sharded.weight_share < 0.53


@pytest.mark.parametrize("name", ["looped", "picked", "MoE"])
@pytest.mark.parametrize("tp", [3, 5])
def test_experts_that_do_not_divide(name, tp):
    source = SPELLINGS[name]()
    assert shard(source, tokens(source), tp=tp, expert_parallel=True).collectives == {"AllReduce": 1}


@pytest.mark.parametrize("name", ["picked", "picked by slot", "MoE"])
def test_the_batch_stays_split_and_can_be_padded(name):
    source = SPELLINGS[name]()
    assert shard(source, tokens(source), dp=2, tp=2, expert_parallel=True).collectives == {"AllReduce": 1}


@pytest.mark.parametrize("name", ["looped", "picked", "MoE"])
def test_a_token_is_computed_only_by_its_own_experts(tmp_path, name):
    """Counts the rows that go into the experts' first layers, on both ranks."""
    source, rows = SPELLINGS[name](), 0
    bundle = specc.compile(source, tmp_path / "bundle", tp=2, expert_parallel=True)
    for rank in (onnx.load(bundle.path / f"rank{rank}.onnx") for rank in range(2)):
        nodes = [node for node in rank.graph.node if node.op_type in ("MoE", "Tanh", "Sigmoid")]
        del rank.graph.node[[node.domain for node in rank.graph.node].index("ai.specc") :], rank.graph.output[:]
        rank.graph.output.extend(onnx.ValueInfoProto(name=node.input[0]) for node in nodes)
        rows += sum(map(len, onnxruntime.InferenceSession(rank.SerializeToString()).run(None, tokens(source)[1])))
    assert rows == 9 * 2


def test_equal_scores_go_to_the_expert_that_the_operator_takes():
    source = SPELLINGS["MoE"]()
    (router,) = (tensor for tensor in source.graph.initializer if tensor.name == "router")
    router.CopyFrom(numpy_helper.from_array(np.zeros((H, E), np.float32), "router"))
    assert shard(source, tokens(source), tp=2, expert_parallel=True).collectives == {"AllReduce": 1}


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("reduce_in", [None, "float16"])
@pytest.mark.parametrize("name", ["looped", "picked", "MoE"])
def test_16_bit_experts_are_added_up_once(name, expert_parallel, reduce_in):
    source = SPELLINGS[name]()
    for tensor in (tensor for tensor in source.graph.initializer if tensor.data_type == TensorProto.FLOAT):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for info in (*source.graph.input, *source.graph.output):
        info.type.tensor_type.elem_type = TensorProto.FLOAT16
    for node in (node for node in source.graph.node if node.op_type == "ConstantOfShape"):
        node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1, np.float16))))
    sharded = shard(source, tokens(source), tp=2, expert_parallel=expert_parallel, reduce_in=reduce_in)
    assert sharded.collectives == {"AllReduce": 1}


def test_a_single_token_that_all_its_slots_share():
    source = picked_by_slot()
    assert shard(source, tokens(source)[0], tp=4, expert_parallel=True, dim={"N": 1}).collectives == {"AllReduce": 1}


@pytest.mark.parametrize("name", ["looped", "picked", "MoE"])
def test_an_emitted_spec_deals_the_experts_out_again(tmp_path, name):
    source, spec = SPELLINGS[name](), tmp_path / "spec.yaml"
    plan = specc.check(source, tp=2, expert_parallel=True, emit_spec=spec)
    assert "experts: tp" in spec.read_text()
    assert specc.check(source, spec=spec).nodes == plan.nodes


def test_a_routing_that_providers_disagree_on_is_sliced_with_a_warning():
    source = quantized("normalize_routing_weights=0")
    with pytest.warns(specc.SpeccWarning, match='cannot take over the routing of node "routed"'):
        assert shard(source, tokens(source), tp=2, expert_parallel=True).weight_share < 0.53


def test_weights_in_a_gpu_s_own_order_are_dealt_out_and_never_sliced():
    plan = specc.check(quantized("normalize_routing_weights=1, weights_prepacked=1"), tp=2)
    assert plan.nodes["routed"].layouts[2] == "[4/tp, 128, 16]"


def test_the_flag_needs_tp_and_experts():
    dense = model(f"g {X} {{ u = MatMul(x, up)  a = Relu(u)  y = MatMul(a, down) }}", up=(H, F), down=(F, H))
    with pytest.raises(specc.SpeccError, match="--expert-parallel splits over the ranks of --tp"):
        specc.check(dense, dp=2, expert_parallel=True)
    with pytest.warns(specc.SpeccWarning, match="found no experts"):
        specc.check(dense, tp=2, expert_parallel=True)
    with pytest.raises(specc.SpeccError, match='`experts` needs a mixture of experts, but "u" matches none'):
        specc.check(dense, spec={"mesh": {"ep": 2}, "nodes": {"u": {"experts": "ep"}}})
