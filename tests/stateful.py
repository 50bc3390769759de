"""The operators of hybrid decoders in each form that onnxruntime's CPU kernels take, and a layer made of them."""

import re
from typing import NamedTuple

import numpy as np

from tests.sharding import model, values

_TYPES = {"float32": "float", "float16": "float16", "int32": "int32", "int64": "int64"}


class Form(NamedTuple):
    """One call. In a shape, `B` marks the dimension of the rows and `H` that of the heads; `T` is the tokens."""

    call: str
    shapes: str
    results: int = 2

    def build(self, tokens=3, **given):
        """Returns the model, its inputs, and a layout for each over the axes `rows` and `heads`.

        `given` has a function for each input that is to be changed.
        """
        feeds, layouts = {}, {}
        for seed, (name, dims) in enumerate(re.findall(r"(\w+)\[(.*?)\]", self.shapes)):
            words = dims.split(",")
            lengths = {"B": 2, "T": tokens, "BT": 2 * tokens}
            feeds[name] = _operand(name, [lengths.get(word) or int(word.lstrip("H")) for word in words], seed)
            layouts[name] = [{"B": "rows", "H": "heads"}.get(word[0]) for word in words]
        feeds |= {name: change(feeds[name]) for name, change in given.items()}
        ports = ", ".join(f"{_TYPES[it.dtype.name]}{list(it.shape)} {name}" for name, it in feeds.items())
        results = ", ".join(["y", "z"][: self.results])
        return model(f"g ({ports}) => ({results}) {{ {results} = com.microsoft.{self.call} }}"), feeds, layouts


def _operand(name, shape, seed):
    """Keys are short and decays negative, as a recurrence needs them to be stable."""
    if name == "at":
        return np.random.default_rng(seed).integers(0, 80, shape)
    numbers = values(shape, seed=seed)
    return {"k": numbers / 4, "decay": -np.abs(numbers), "beta": np.abs(np.tanh(numbers))}.get(name, numbers)


def _linear(rule, queries, keys, gates="", operands="q, k, v, past"):
    call = f'LinearAttention<q_num_heads={queries}, kv_num_heads=4, update_rule="{rule}">({operands})'
    state = "past[B,H4,4,3]" * ("past" in operands)
    return Form(call, f"q[B,T,H{4 * queries}] k[B,T,H{4 * keys}] v[B,T,H12] {state} {gates}")


_GATED = "q, k, v, past, decay, beta"
_HEADS, _STATE = "q[B,T,H2,4] k[B,T,H2,4] v[B,T,H4,3]", "past[B,H4,3,4]"
_TABLES = "at[3,B,T] cos[80,4] sin[80,4]"

FORMS = {
    "convolution": Form(
        'CausalConvWithState<activation="silu">(x, w, bias, past)', "x[B,H6,T] w[H6,1,5] bias[H6] past[B,H6,4]"
    ),
    "dilated convolution": Form("CausalConvWithState<dilation=2>(x, w)", "x[B,H6,T] w[H6,1,2]"),
    "channels last": Form(
        "CausalConvWithState<channels_last=1>(x, w, bias, past)", "x[B,T,H2,3] w[H6,1,3] bias[H6] past[B,2,H2,3]"
    ),
    "linear": _linear("linear", 8, 2, operands="q, k, v"),
    "gated by feature": _linear("gated", 4, 4, "decay[B,T,H16]", "q, k, v, past, decay"),
    "delta": _linear("delta", 2, 4, "beta[B,T,1]", "q, k, v, past, , beta"),
    "gated delta": _linear("gated_delta", 2, 2, "decay[B,T,H4] beta[B,T,H4]", _GATED),
    "gated delta by feature": _linear("gated_delta", 8, 4, "decay[B,T,H16] beta[B,T,H4]", _GATED),
    "delta net": Form(
        'GatedDeltaNet<gate_activation="qwen", beta_activation="sigmoid", qk_l2_norm=1>'
        "(q, k, v, , g, b, past, a_log, bias)",
        f"{_HEADS} g[B,T,H4] b[B,T,H4] {_STATE} a_log[H4] bias[H4]",
    ),
    "delta net by feature": Form(
        'GatedDeltaNet<gate_activation="kda", qk_l2_norm=1, scale=0.3>(q, k, v, , g, beta, , a_log, bias)',
        f"{_HEADS} g[B,T,H4,4] beta[B,T,H4] a_log[H4] bias[H16]",
    ),
    "delta net by token": Form(
        'GatedDeltaNet<update_rule="gated">(q, k, v, , decay, , past)',
        f"q[BT,H2,4] k[BT,H2,4] v[BT,H4,3] decay[BT,H4] {_STATE}",
    ),
    "cross attention": Form(
        "MultiHeadAttention<num_heads=2>(q, key, v, bias)", "q[B,T,H8] key[B,H2,5,4] v[B,H2,5,4] bias[24]", 1
    ),
    "gate": Form("LinearAttentionGate(a, bias, scale, b)", "a[B,T,H4] bias[H4] scale[H4] b[B,T,H4]"),
    "gated norm": Form("GatedRMSNorm(x, scale, gate)", "x[B,T,H8] scale[4] gate[B,T,H8]", 1),
    "sigmoid norm": Form('GatedRMSNorm<activation="sigmoid">(x, scale, gate)', "x[B,H2,4] scale[4] gate[B,H2,4]", 1),
    "rotary in sections": Form(
        "MRotaryEmbedding<mrope_section=[1,2,1], scale=0.5, interleaved=1>(x, at, cos, sin)",
        f"x[B,H2,T,8] {_TABLES}",
        1,
    ),
    "rotary by turns": Form(
        "MRotaryEmbedding<mrope_section=[2,1,1], mrope_layout=1, num_heads=2, rotary_embedding_dim=8>(x, at, cos, sin)",
        f"x[B,T,H24] {_TABLES}",
        1,
    ),
}


def hybrid(op, keys):
    """Returns Qwen3.5's layer of linear attention, with 4 value heads. "packed" is a form of GatedDeltaNet."""
    width = 8 * keys + 16
    parts = "q, k, v = Split<axis=-1>(mixed, widths)"
    net = "net, present_s = com.microsoft.GatedDeltaNet<qk_l2_norm=1>({}, , g, beta, past_s) o = Reshape(net, flat)"
    recurrence = {
        "LinearAttention": f"""{parts} o, present_s = com.microsoft.LinearAttention<q_num_heads={keys}, kv_num_heads=4>(
            q, k, v, past_s, g, beta)""",
        "GatedDeltaNet": f"{parts} qh = Reshape(q, heads) kh = Reshape(k, heads) vh = Reshape(v, heads) "
        + net.format("qh, kh, vh"),
        "packed": net.format("mixed, , "),
    }[op]
    return model(
        f"""g (float[b,s,8] x, float[b,{width},2] past_c, float[b,4,4,4] past_s)
            => (float[b,s,8] y, float[b,{width},2] present_c, float[b,4,4,4] present_s) {{
            packed = MatMul(x, wqkv) z = MatMul(x, wz) a = MatMul(x, wa) rate = MatMul(x, wb)
            first = Transpose<perm=[0,2,1]>(packed)
            c, present_c = com.microsoft.CausalConvWithState<activation="silu">(first, taps, , past_c)
            mixed = Transpose<perm=[0,2,1]>(c) g, beta = com.microsoft.LinearAttentionGate(a, bias, slopes, rate)
            {recurrence} normed = com.microsoft.GatedRMSNorm(o, scale, z) y = MatMul(normed, wo)
        }}""",
        wqkv=values((8, width)) / 4,
        wz=(8, 16),
        wa=(8, 4),
        wb=(8, 4),
        wo=(16, 8),
        taps=(width, 1, 3),
        bias=(4,),
        scale=(4,),
        slopes=np.float32([-1, -0.5, -2, -0.1]),
        widths=[4 * keys, 4 * keys, 16],
        heads=[0, 0, -1, 4],
        flat=[0, 0, 16],
    )
