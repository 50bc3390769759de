"""Tiny decoders with a cache, as PyTorch's exporters and onnxruntime-genai's builder spell them."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from tests.sharding import model, values

VOCABULARY, DEPTH, LONGEST = 61, 16, 512
PROMPTS = [[5, 17, 30, 44, 9, 12, 57], [40, 3], [1, 2, 3, 4]]

_LOWEST = np.float32(np.finfo(np.float32).min)
_ANGLES = 100.0 ** -np.linspace(0, 1, DEPTH // 2, endpoint=False, dtype=np.float32)
_FEED_FORWARD = """
    o$ = MatMul(c$, wo$) a$ = Add(h$, o$) {norm} gate$ = MatMul(m$, wgate$) up$ = MatMul(m$, wup$)
    open$ = Sigmoid(gate$) act$ = Mul(open$, up$) down$ = MatMul(act$, wdown$) h$+ = Add(a$, down$)"""


def plain(layers=2, heads=4, kv_heads=2, has_positions=True, window=None, softcap=None, turn="high$#, low$#"):
    """Standard operators only. `turn` gives the order of a rotation's halves."""

    def norm(x, y, gain):
        return f"""{y}2 = Pow({x}, square) {y}m = ReduceMean({y}2, minus) {y}e = Add({y}m, epsilon) {y}s = Sqrt({y}e)
            {y}r = Reciprocal({y}s) {y}n = Mul({x}, {y}r) {y} = Mul({gain}, {y}n)"""

    rotation = f"""low$# = Slice(#t$, zero, half, minus) top$# = Slice(#t$, half, depth, minus) high$# = Neg(top$#)
        turned$# = Concat<axis=-1>({turn}) straight$# = Mul(#t$, cos) crossed$# = Mul(turned$#, sin)
        #r$ = Add(straight$#, crossed$#) """
    projection = "#$ = MatMul(n$, w#$) #h$ = Reshape(#$, by_head) #t$ = Transpose<perm=[0,2,1,3]>(#h$) "
    repeat = "#u$ = Unsqueeze(present_#$, two) #e$ = Expand(#u$, repeat) #all$ = Reshape(#e$, all_heads) "
    capped = "u$ = Div(scaled$, cap) t$ = Tanh(u$) s$ = Mul(t$, cap)" if softcap else "s$ = Identity(scaled$)"
    layer = f"""{norm("h$", "n$_", "gain$")} n$ = Identity(n$_) {_each(projection, "qkv")} {_each(rotation, "qk")}
        present_k$ = Concat<axis=2>(past_k$, kr$) present_v$ = Concat<axis=2>(past_v$, vt$) {_each(repeat, "kv")}
        kx$ = Transpose<perm=[0,1,3,2]>(kall$) dots$ = MatMul(qr$, kx$) scaled$ = Mul(dots$, scale) {capped}
        masked$ = Add(s$, bias) p$ = Softmax(masked$) mixed$ = MatMul(p$, vall$)
        back$ = Transpose<perm=[0,2,1,3]>(mixed$) c$ = Reshape(back$, joined)
        {_FEED_FORWARD.format(norm=norm("a$", "m$_", "second$") + " m$ = Identity(m$_)")}"""
    positions = "" if has_positions else "position_ids = Unsqueeze(news, zero)"
    start = f"""batch = Shape<end=1>(input_ids) seq = Shape<start=1>(input_ids) past = Shape<start=2, end=3>(past_k0)
        total = Add(past, seq) by_head = Concat<axis=0>(batch, seq, minus, depth)
        joined = Concat<axis=0>(batch, seq, minus) all_heads = Concat<axis=0>(batch, heads, total, depth)
        first = Squeeze(past) last = Squeeze(total) news = Range(first, last, step) slots = Range(origin, last, step)
        {positions} column = Unsqueeze(news, one) ago = Sub(column, slots) earlier = GreaterOrEqual(ago, origin)
        near = Less(ago, window) causal = And(earlier, near) kept = Cast<to={TensorProto.BOOL}>(attention_mask)
        wide = Unsqueeze(kept, middle) rows = Slice(wide, zero, total, minus) visible = And(rows, causal)
        bias = Where(visible, nothing, lowest) places = Cast<to={TensorProto.FLOAT}>(position_ids)
        tall = Unsqueeze(places, outer) angles = Mul(tall, rates) cos = Cos(angles) sin = Sin(angles)"""
    constants = {"zero": [0], "one": [1], "two": [2], "minus": [-1], "middle": [1, 2], "outer": [1, 3], "origin": 0}
    constants |= {"step": 1, "half": [DEPTH // 2], "depth": [DEPTH], "heads": [heads], "window": window or 1 << 30}
    constants |= {"repeat": [1, 1, heads // kv_heads, 1, 1], "rates": np.tile(_ANGLES, 2), "lowest": _LOWEST}
    numbers = {"square": 2, "epsilon": 1e-5, "nothing": 0, "scale": DEPTH**-0.5, "cap": softcap or 1}
    constants |= {name: np.float32(number) for name, number in numbers.items()}
    inputs = ", int64[batch,seq] position_ids" * has_positions
    return _stack(start, layer, layers, heads, kv_heads, inputs, constants)


def grouped(layers=2, heads=4, kv_heads=2, window=-1, sinks=False, head_norms=False):
    """GroupQueryAttention, which counts each row's tokens and turns its own queries and keys."""
    extra = ', "", "", sinks$' * sinks
    norm = "#h$ = Reshape(#$, by_head) #n$ = SimplifiedLayerNormalization(#h$, #gain$) #m$ = Reshape(#n$, joined) "
    layer = f"""n$ = SimplifiedLayerNormalization(h$, gain$) {_each("#$ = MatMul(n$, w#$) ", "qkv")}
        {_each(norm if head_norms else "#m$ = Identity(#$) ", "qk")}
        c$, present_k$, present_v$ = com.microsoft.GroupQueryAttention
            <num_heads={heads}, kv_num_heads={kv_heads}, do_rotary=1, local_window_size={window}>
            (qm$, km$, v$, past_k$, past_v$, lasts, total, cosines, sines{extra})
        {_FEED_FORWARD.format(norm="m$ = SimplifiedLayerNormalization(a$, second$)")}"""
    start = f"""counts = ReduceSum<keepdims=0>(attention_mask, one) ends = Sub(counts, one)
        lasts = Cast<to={TensorProto.INT32}>(ends) lengths = Shape(attention_mask) width = Gather(lengths, step)
        total = Cast<to={TensorProto.INT32}>(width)"""
    angles = np.arange(LONGEST, dtype=np.float32)[:, None] * _ANGLES
    constants = {"one": [1], "step": 1, "cosines": np.cos(angles), "sines": np.sin(angles)}
    constants |= {"by_head": [0, 0, -1, DEPTH], "joined": [0, 0, -1]} if head_norms else {}
    own = ({"sinks$": (heads,)} if sinks else {}) | (
        dict.fromkeys(["qgain$", "kgain$"], (DEPTH,)) if head_norms else {}
    )
    return _stack(start, layer, layers, heads, kv_heads, "", constants, own)


def _each(text, letters):
    return "".join(text.replace("#", letter) for letter in letters)


def _stack(start, layer, layers, heads, kv_heads, inputs, constants, own=None):
    """`$` in a name is the layer's number."""
    width, narrow, hidden = heads * DEPTH, kv_heads * DEPTH, 96
    shapes = {"gain$": (width,), "second$": (width,), "wq$": (width, width), "wo$": (width, width), **(own or {})}
    shapes |= {"wk$": (width, narrow), "wv$": (width, narrow), "wdown$": (hidden, width)}
    shapes |= {"wgate$": (width, hidden), "wup$": (width, hidden), "head": (width, VOCABULARY)}
    named = {name.replace("$", str(n)): shape for n in range(layers) for name, shape in shapes.items()}
    weights = {
        name: values(shape, seed=seed) / shape[0] ** 0.5 * 2 + (len(shape) == 1)
        for seed, (name, shape) in enumerate(named.items())
    }
    body = "".join(layer.replace("h$+", f"h{n + 1}").replace("$", str(n)) for n in range(layers))
    pasts, presents = (
        "".join(f", float[batch,{kv_heads},{slots},{DEPTH}] {name}_{kind}{n}" for n in range(layers) for kind in "kv")
        for name, slots in (("past", "past"), ("present", "total"))
    )
    return model(
        f"""g (int64[batch,seq] input_ids, int64[batch,total] attention_mask{inputs}{pasts})
            => (float[batch,seq,{VOCABULARY}] logits{presents}) {{
            {start} h0 = Gather(table, input_ids) {body} logits = MatMul(h{layers}, head)
        }}""",
        table=values((VOCABULARY, width)),
        **weights | constants,
    )


def in_float16(source):
    def narrow(kind):
        return TensorProto.FLOAT16 if kind == TensorProto.FLOAT else kind

    for tensor in (each for each in source.graph.initializer if each.data_type == TensorProto.FLOAT):
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), tensor.name))
    for kind in (each.type.tensor_type for each in (*source.graph.input, *source.graph.output)):
        kind.elem_type = narrow(kind.elem_type)
    return source


def logits_of(source, tokens):
    """The source's logits after each of the tokens, from one call with an empty cache."""
    proto = source if isinstance(source, onnx.ModelProto) else onnx.load(source, load_external_data=False)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(source.SerializeToString() if proto is source else source, options)
    given = {"input_ids": tokens, "attention_mask": [1] * len(tokens), "position_ids": range(len(tokens))}
    feeds = {}
    for each in proto.graph.input:
        kind = each.type.tensor_type
        dtype, dims = helper.tensor_dtype_to_np_dtype(kind.elem_type), [dim.dim_value for dim in kind.shape.dim]
        if each.name in given:
            feeds[each.name] = np.tile(np.array(given[each.name], dtype), [*dims[:-2], 1, 1])
        else:
            feeds[each.name] = np.zeros((1, *dims[1:]), dtype)
    return session.run(["logits"], feeds)[0][0].astype(np.float64)


def assert_greedy(source, prompts, answers, slack=1e-4):
    """Each token is the source's likeliest, or within `slack` of the logits' range from it."""
    for prompt, answer in zip(prompts, answers, strict=True):
        rows = logits_of(source, [*prompt, *answer[:-1]])[len(prompt) - 1 :]
        gaps = (rows.max(1) - rows[np.arange(len(answer)), answer]) / np.ptp(rows, axis=1)
        assert gaps.max() <= slack, f"{answer}, but the source gives {rows.argmax(1).tolist()}"


def save_with_tokenizer(source, folder, **settings):
    """Word n is `wn`. Gives the model's path."""
    words = {f"w{number}": number for number in range(VOCABULARY)}
    tokenizer = dict.fromkeys(["truncation", "padding", "normalizer", "post_processor", "decoder"]) | {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "w0"},
    }
    folder.mkdir(exist_ok=True)
    onnx.save(source, folder / "model.onnx")
    for name, fields in {"tokenizer": tokenizer, **settings}.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder / "model.onnx"


def edited(source, text, **constants):
    """Nodes in ONNX text take the place of those that give the same names. New names go before the next of those."""
    graph, waiting = source.graph, []
    for node in onnx.parser.parse_graph(f"g () => () {{ {text} }}").node:
        waiting.append(node)
        if places := [index for index, old in enumerate(graph.node) if node.output[0] in old.output]:
            del graph.node[places[0]]
            for offset, new in enumerate(waiting):
                graph.node.insert(places[0] + offset, new)
            waiting = []
    assert not waiting
    graph.initializer.extend(numpy_helper.from_array(np.asarray(it), name) for name, it in constants.items())
    return source
