"""Tiny encoder-decoders, as folders of the graphs that Optimum writes."""

import json
import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from tests.sharding import model, values

VOCABULARY, WIDTH, HEADS, DEPTH, POSITIONS, LAYERS = 61, 64, 4, 16, 40, 2
BINS, FRAMES = 8, 100  # of speech. The encoder keeps every second frame.
START = 3
TEXTS = [[5, 17, 30, 44, 9, 12, 57], [40, 3], list(range(4, 30))]

_CONSTANTS = {"zero": [0], "one": [1], "minus": [-1], "middle": [1, 2], "origin": 0, "step": 1, "furthest": 6}
_CONSTANTS |= {"heads": [HEADS, DEPTH], "width": [WIDTH], "end": [2**63 - 1], "last_axis": [3], "two": [2]}
_CONSTANTS |= {"nothing": np.float32(0), "lowest": np.finfo(np.float32).min, "scale": np.float32(DEPTH**-0.5)}


def _by_head(name, x, lengths=None):
    """Exporters take the batch from the shape of `lengths`, which may be another tensor than `x`."""
    return f"""{name}_ = MatMul({x}, w{name})  {name}b = Shape<end=1>({lengths or x})
        {name}s = Concat<axis=0>({name}b, minus, heads)  {name}h = Reshape({name}_, {name}s)
        {name} = Transpose<perm=[0,2,1,3]>({name}h) """


def _attention(name, x, keys, given_values, bias):
    return f"""{_by_head(f"{name}q", x)}  {name}t = Transpose<perm=[0,1,3,2]>({keys})
        {name}d = MatMul({name}q, {name}t)
        {name}e = Mul({name}d, scale)  {name}f = {f"Add({name}e, {bias})" if bias else f"Identity({name}e)"}
        {name}p = Softmax({name}f)  {name}m = MatMul({name}p, {given_values})
        {name}n = Transpose<perm=[0,2,1,3]>({name}m)  {name}j = Shape({x})  {name}r = Reshape({name}n, {name}j)
        {name}o = MatMul({name}r, w{name}o)  {name} = Add({x}, {name}o) """


def _feed_forward(name, x):
    return f"""{name}u = MatMul({x}, w{name}u)  {name}a = Tanh({name}u)  {name}d = MatMul({name}a, w{name}d)
        {name} = Add({x}, {name}d) """


def _hidden(mask):
    return f"kept = Cast<to=9>({mask})  wide = Unsqueeze(kept, middle)  hidden = Where(wide, nothing, lowest) "


def _graph(text, **shapes):
    """A weight is drawn by its name, so that all graphs have the same."""
    graph = onnx.parser.parse_graph(text)
    read = {name for node in graph.node for name in node.input} - {name for node in graph.node for name in node.output}
    shapes = {name: (WIDTH, WIDTH) for name in read if name[0] == "w" and name not in _CONSTANTS} | shapes
    weights = {name: values(shapes[name], seed=zlib.crc32(name.encode())) / 4 for name in read & shapes.keys()}
    return model(text, **weights, **{name: it for name, it in _CONSTANTS.items() if name in read})


def encoder(takes_speech=False):
    if takes_speech:
        inputs, bias = f"float[batch,{BINS},{FRAMES}] input_features", None
        start = "c = Conv<strides=[2], pads=[1,1]>(input_features, kernel)  x = Transpose<perm=[0,2,1]>(c) "
    else:
        inputs, bias = "int64[batch,length] input_ids, int64[batch,length] attention_mask", "hidden"
        start = f"x = Gather(table, input_ids)  {_hidden('attention_mask')}"
    layer = _by_head("ek", "x") + _by_head("ev", "x") + _attention("ea", "x", "ek", "ev", bias)
    return _graph(
        f"""g ({inputs}) => (float[batch,encoded,{WIDTH}] last_hidden_state) {{
            {start} {layer} {_feed_forward("last_hidden_state", "ea")} }}""",
        table=(VOCABULARY, WIDTH),
        kernel=(WIDTH, BINS, 3),
    )


def decoder(has_past, takes_speech=False):
    """For text it has T5's bias by distance. For speech it has Whisper's positions, and with a past no causal mask."""
    past = "Shape<start=2, end=3>(pdk0)" if has_past else "Identity(zero)"
    body = f"""past = {past}  new = Shape<start=1>(input_ids)  total = Add(past, new)  first = Squeeze(past)
        last = Squeeze(total)  news = Range(first, last, step)  slots = Range(origin, last, step)
        column = Unsqueeze(news, one)  ago = Sub(column, slots)  earlier = GreaterOrEqual(ago, origin)
        causal = Where(earlier, nothing, lowest)  words = Gather(table, input_ids) """
    if takes_speech:
        body += "own = Slice(places, past, total, zero)  h0 = Add(words, own) "
        bias, cross_bias = None if has_past else "causal", None
    else:
        body += f"""h0 = Identity(words)  bucket = Clip(ago, origin, furthest)
            by_head = Gather<axis=1>(distances, bucket)  back = Neg(new)  same = Slice(by_head, back, end, one)
            bias = Add(same, causal)
            {_hidden("encoder_attention_mask")}"""
        bias, cross_bias = "bias", "hidden"
    for n in range(LAYERS):
        body += _by_head(f"k{n}", f"h{n}") + _by_head(f"v{n}", f"h{n}")
        for kind in "kv":
            body += f"dk{n} = ".replace("k", kind)
            body += f"Concat<axis=2>(pd{kind}{n}, {kind}{n}) " if has_past else f"Identity({kind}{n}) "
        body += _attention(f"s{n}", f"h{n}", f"dk{n}", f"dv{n}", bias)
        body += "".join(_by_head(f"e{kind}{n}", "encoder_hidden_states", f"s{n}") for kind in "kv" * (not has_past))
        keys, given_values = (f"{'p' * has_past}e{kind}{n}" for kind in "kv")
        body += _attention(f"c{n}", f"s{n}", keys, given_values, cross_bias) + _feed_forward(f"h{n + 1}", f"c{n}")
    caches = [(side, kind, n) for n in range(LAYERS) for side in "de" for kind in "kv"]
    slots = {"d": "past", "e": "encoded"}
    inputs = ["int64[batch,length] input_ids", *["int64[batch,encoded] encoder_attention_mask"] * (not takes_speech)]
    inputs += [f"float[batch,encoded,{WIDTH}] encoder_hidden_states"] * (not has_past)
    inputs += [f"float[batch,{HEADS},{slots[side]},{DEPTH}] p{side}{kind}{n}" for side, kind, n in caches if has_past]
    outputs = [f"float[batch,length,{VOCABULARY}] logits"]
    outputs += [f"float[batch,{HEADS},?,{DEPTH}] {s}{kind}{n}" for s, kind, n in caches if s == "d" or not has_past]
    made = _graph(
        f"""g ({", ".join(inputs)}) => ({", ".join(outputs)}) {{
            {body} turned = Transpose(table)  logits = MatMul(h{LAYERS}, turned) }}""",
        table=(VOCABULARY, WIDTH),
        places=(POSITIONS, WIDTH),
        distances=(HEADS, 7),
    )
    words, names = {"d": "decoder", "e": "encoder", "k": "key", "v": "value"}, {}
    for side, kind, n in caches:
        own = f"{n}.{words[side]}.{words[kind]}"
        names |= {f"p{side}{kind}{n}": f"past_key_values.{own}", f"{side}{kind}{n}": f"present.{own}"}
    return renamed(made, names)


def renamed(source, names):
    for node in source.graph.node:
        node.input[:], node.output[:] = ([names.get(it, it) for it in own] for own in (node.input, node.output))
    for info in (*source.graph.input, *source.graph.output):
        info.name = names.get(info.name, info.name)
    return source


def merged(first, later):
    """One If around both graphs, whose later branch gives placeholders for what it lacks."""
    branches = {}
    for side, graph in {"else_branch": first.graph, "then_branch": later.graph}.items():
        made = {name for node in graph.node for name in node.output}
        empty = helper.make_tensor("", TensorProto.FLOAT, [0, 1, 1, 1], [])
        lacking = [
            helper.make_node("Constant", [], [it.name], value=empty) for it in first.graph.output if it.name not in made
        ]
        branches[side] = helper.make_graph([*graph.node, *lacking], side, [], first.graph.output)
    switch = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    choice = helper.make_node("If", [switch.name], [info.name for info in first.graph.output], "if", **branches)
    inputs = {info.name: info for each in (first, later) for info in each.graph.input}
    weights = {tensor.name: tensor for each in (first, later) for tensor in each.graph.initializer}
    graph = helper.make_graph([choice], "g", [*inputs.values(), switch], first.graph.output, weights.values())
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)


def save(folder, takes_speech=False, is_merged=True, suffix="", **settings):
    """Gives the folder. `settings` go into `generation_config.json`."""
    first, later = decoder(False, takes_speech), decoder(True, takes_speech)
    graphs = {"decoder_model_merged": merged(first, later)} if is_merged else {}
    graphs = graphs or {"decoder_model": first, "decoder_with_past_model": later}
    folder.mkdir(exist_ok=True, parents=True)
    for name, graph in (graphs | {"encoder_model": encoder(takes_speech)}).items():
        onnx.save(graph, folder / f"{name}{suffix}.onnx")
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": START} | settings))
    if takes_speech:
        (folder / "preprocessor_config.json").write_text(json.dumps({"feature_size": BINS, "chunk_length": 1}))
    return folder


class Exported:
    """The encoder and the first decoder on onnxruntime, which reads each text whole."""

    def __init__(self, takes_speech=False, given_encoder=None):
        graphs = given_encoder or encoder(takes_speech), decoder(False, takes_speech)
        self._encoder, self._decoder = (onnxruntime.InferenceSession(it.SerializeToString()) for it in graphs)

    def logits(self, given, tokens):
        """The logits after the tokens, for a list of ids or the features of one window."""
        mask = [[1] * len(given)]
        is_text = isinstance(given, list)
        feeds = {"input_ids": [given], "attention_mask": mask} if is_text else {"input_features": given[None]}
        feeds = {"encoder_hidden_states": self._encoder.run(None, feeds)[0], "input_ids": [tokens]}
        return self._decoder.run(["logits"], feeds | ({"encoder_attention_mask": mask} if is_text else {}))[0][0, -1]

    def greedy(self, given, count, prompt=(START,)):
        tokens = list(prompt)
        for _ in range(count):
            logits = self.logits(given, tokens)
            logits[tokens] = -np.inf  # random weights repeat themselves, which would hide much
            tokens.append(int(logits.argmax()))
        return tokens[len(prompt) :]


NO_REPEATS = {"no_repeat_ngram_size": 1}  # the setting under which `Exported.greedy` is the answer
