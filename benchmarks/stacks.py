"""Transformer stacks of any size, for benchmarks. Their weights are external data, random or a sparse file of zeros."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from specc.ir.builder import Builder
from specc.ir.schema import CONTRIB
from specc.source.constant import stored_bytes

_OPSET = 20
_BLOCK = 1 << 24


class _Stack:
    def __init__(self, path: Path) -> None:
        self.path, self.emit, self.end = path, Builder({"": _OPSET, CONTRIB: 1}), 0

    def op(self, op, *inputs, **parameters):
        (result,) = self.ops(1, op, *inputs, **parameters)
        return result

    def ops(self, count, op, *inputs, **parameters):
        results = self.emit.ops(count, op, *inputs, **parameters)
        self.emit.proto.node[-1].name = results[0]
        return results

    def weight(self, name, *shape, dtype=TensorProto.FLOAT):
        length = stored_bytes(dtype, math.prod(shape))
        name = f"{self.emit.scope.strip('/').replace('/', '.')}.{name}"
        tensor = self.emit.proto.initializer.add(name=name, data_type=dtype, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", f"{self.path.name}.data"), ("offset", self.end), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
        self.end += length
        return name

    def linear(self, scope, x, features, width):
        self.emit.scope = scope
        return self.op("MatMul", x, self.weight("weight", features, width))

    def int4(self, scope, x, features, width):
        self.emit.scope, blocks = scope, features // 32
        packed = self.weight("weight", width, blocks, 16, dtype=TensorProto.UINT8)
        sizes = {"K": features, "N": width, "bits": 4, "block_size": 32, "accuracy_level": 4}
        return self.op("MatMulNBits", x, packed, self.weight("scales", width, blocks), domain=CONTRIB, **sizes)

    def heads(self, x, count, order=(0, 2, 1, 3)):
        return self.op("Transpose", self.op("Reshape", x, shape=[0, 0, count, -1]), perm=order)

    def attend(self, q, k_transposed, v, depth):
        scores = self.op("Mul", self.op("MatMul", q, k_transposed), self.emit.constant(depth**-0.5, TensorProto.FLOAT))
        mixed = self.op("MatMul", self.op("Softmax", scores), v)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[0, 2, 1, 3]), shape=[0, 0, -1])

    def rms_norm(self, scope, x, width):
        self.emit.scope = scope
        mean = self.op("ReduceMean", self.op("Mul", x, x), axes=[-1])
        root = self.op("Sqrt", self.op("Add", mean, self.emit.constant(1e-5, TensorProto.FLOAT)))
        return self.op("Mul", self.op("Div", x, root), self.weight("weight", width))

    def save(self, source, result, shape, random):
        graph = self.emit.proto
        graph.name = "stack"
        graph.input.insert(0, source)
        self.emit.node("Identity", [result], ["y"])
        graph.output.append(helper.make_tensor_value_info("y", TensorProto.FLOAT, shape))
        opsets = [helper.make_opsetid(*opset) for opset in self.emit.opsets.items()]
        onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), self.path)
        with self.path.with_name(f"{self.path.name}.data").open("wb") as file:
            block = np.random.default_rng(0).normal(0, 0.02, _BLOCK // 4).astype(np.float32) if random else None
            for _ in range(0, self.end if random else 0, _BLOCK):
                file.write(block)
            file.truncate(self.end)
        return self.path


def gpt2(path: Path, layers: int, *, width=768, heads=12, batch=2, seq=128, random=False) -> Path:
    """Pre-norm blocks with fused QKV and a GELU MLP, from hidden state to hidden state."""
    stack, x = _Stack(path), "x"
    for layer in (f"/h.{index}" for index in range(layers)):
        stack.emit.scope = f"{layer}/ln_1"
        normed = stack.op("LayerNormalization", x, stack.weight("weight", width), stack.weight("bias", width))
        q, k, v = stack.ops(3, "Split", stack.linear(f"{layer}/qkv", normed, width, 3 * width), axis=-1, num_outputs=3)
        stack.emit.scope = f"{layer}/attn"
        parts = stack.heads(q, heads), stack.heads(k, heads, (0, 2, 3, 1)), stack.heads(v, heads)
        x = stack.op("Add", x, stack.linear(f"{layer}/proj", stack.attend(*parts, width // heads), width, width))
        stack.emit.scope = f"{layer}/ln_2"
        normed = stack.op("LayerNormalization", x, stack.weight("weight", width), stack.weight("bias", width))
        hidden = stack.op("Gelu", stack.linear(f"{layer}/up", normed, width, 4 * width))
        x = stack.op("Add", x, stack.linear(f"{layer}/down", hidden, 4 * width, width))
    shape = [batch, seq, width]
    return stack.save(helper.make_tensor_value_info("x", TensorProto.FLOAT, shape), x, shape, random)


def llama(
    path: Path,
    layers: int,
    *,
    width=4096,
    heads=32,
    kv_heads=8,
    hidden=14336,
    vocabulary=32000,
    batch="batch",
    seq="seq",
    random=False,
) -> Path:
    """An embedding, blocks with grouped-query attention and a gated MLP, and a head."""
    stack, depth, shared = _Stack(path), width // heads, heads // kv_heads

    def repeated(x):
        wide = stack.op("Expand", stack.op("Unsqueeze", stack.heads(x, kv_heads), axes=[2]), shape=[1, 1, shared, 1, 1])
        return stack.op("Reshape", wide, shape=[0, heads, -1, depth])

    stack.emit.scope = "/embed"
    x = stack.op("Gather", stack.weight("weight", vocabulary, width), "input_ids")
    for layer in (f"/layers.{index}" for index in range(layers)):
        normed = stack.rms_norm(f"{layer}/input_norm", x, width)
        q = stack.heads(stack.linear(f"{layer}/q", normed, width, width), heads)
        k = repeated(stack.linear(f"{layer}/k", normed, width, kv_heads * depth))
        v = repeated(stack.linear(f"{layer}/v", normed, width, kv_heads * depth))
        stack.emit.scope = f"{layer}/attn"
        mixed = stack.attend(q, stack.op("Transpose", k, perm=[0, 1, 3, 2]), v, depth)
        x = stack.op("Add", x, stack.linear(f"{layer}/o", mixed, width, width))
        normed = stack.rms_norm(f"{layer}/post_norm", x, width)
        gate, up = (stack.linear(f"{layer}/{name}", normed, width, hidden) for name in ("gate", "up"))
        gated = stack.op("Mul", stack.op("Mul", gate, stack.op("Sigmoid", gate)), up)
        x = stack.op("Add", x, stack.linear(f"{layer}/down", gated, hidden, width))
    logits = stack.linear("/head", stack.rms_norm("/norm", x, width), width, vocabulary)
    tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, [batch, seq])
    return stack.save(tokens, logits, [batch, seq, vocabulary], random)


def cached_decoder(
    path: Path, layers: int, linear: Callable, mlp: Callable, width, heads, kv_heads, vocabulary, random=False
) -> Path:
    """As onnxruntime-genai's builder writes one: packed QKV, GroupQueryAttention and a KV cache."""
    stack, depth = _Stack(path), 128
    graph, cache = stack.emit.proto, ["batch", kv_heads, "past", depth]
    graph.input.append(helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch", "text"]))
    stack.emit.scope = "/mask"
    counts = stack.op("ReduceSum", stack.op("Cast", "attention_mask", to=TensorProto.INT32), axes=[1], keepdims=0)
    last, total = (
        stack.op("Sub", counts, stack.emit.constant(1, TensorProto.INT32)),
        stack.op("ReduceMax", counts, keepdims=0),
    )
    stack.emit.scope = "/embed"
    x = stack.op("Gather", stack.weight("weight", vocabulary, width), "input_ids")
    tables = [stack.weight(name, 8192, depth // 2) for name in ("cos", "sin")]
    for layer in (f"/layers.{index}" for index in range(layers)):
        normed = stack.rms_norm(f"{layer}/input_norm", x, width)
        packed = linear(stack, f"{layer}/qkv", normed, width, (heads + 2 * kv_heads) * depth)
        past = [f"{layer}/past_{part}" for part in ("key", "value")]
        operands, sizes = (
            [packed, "", "", *past, last, total, *tables],
            {"num_heads": heads, "kv_num_heads": kv_heads},
        )
        mixed, *present = stack.ops(3, "GroupQueryAttention", *operands, domain=CONTRIB, do_rotary=1, **sizes)
        graph.input.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, cache) for name in past)
        graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in present)
        x = stack.op("Add", x, linear(stack, f"{layer}/o", mixed, heads * depth, width))
        x = stack.op("Add", x, mlp(stack, layer, stack.rms_norm(f"{layer}/post_norm", x, width)))
    logits = linear(stack, "/head", stack.rms_norm("/norm", x, width), width, vocabulary)
    tokens = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "seq"])
    return stack.save(tokens, logits, ["batch", "seq", vocabulary], random)


def tiny_int4(path: Path) -> Path:
    return cached_decoder(path, 1, _Stack.int4, lambda stack, layer, x: x, 128, 2, 2, 128)


def _gated(linear: Callable, width: int, hidden: int) -> Callable:
    def mlp(stack, layer, x):
        gate, up = (linear(stack, f"{layer}/{name}", x, width, hidden) for name in ("gate", "up"))
        gated = stack.op("Mul", stack.op("Mul", gate, stack.op("Sigmoid", gate)), up)
        return linear(stack, f"{layer}/down", gated, hidden, width)

    return mlp


def gated_decoder(path: Path, layers: int, *, width: int, heads: int, vocabulary: int) -> Path:
    """Its weights are random and in float32."""
    mlp = _gated(_Stack.linear, width, 4 * width)
    return cached_decoder(path, layers, _Stack.linear, mlp, width, heads, heads, vocabulary, random=True)


def llama_70b_int4(path: Path) -> Path:
    return cached_decoder(path, 80, _Stack.int4, _gated(_Stack.int4, 8192, 28672), 8192, 64, 8, 128256)


def stacked_experts(path: Path) -> Path:
    """The sizes of Qwen3-235B-A22B. Each token's experts are gathered from their stack, as transformers 5 has it."""
    width, hidden, count, chosen = 4096, 1536, 128, 8

    def mlp(stack, layer, x):
        op, rows = stack.op, stack.op("Reshape", x, shape=[-1, width])
        shares, numbers = stack.ops(
            2, "TopK", op("Softmax", stack.linear(f"{layer}/router", rows, width, count)), K=[chosen]
        )
        stack.emit.scope, numbers = f"{layer}/experts", op("Reshape", numbers, shape=[-1, 1])
        rows = op("Reshape", op("Expand", op("Unsqueeze", rows, axes=[1]), shape=[1, chosen, 1]), shape=[-1, width, 1])
        both = op("MatMul", op("GatherND", stack.weight("gate_up", count, 2 * hidden, width), numbers), rows)
        gate, up = stack.ops(2, "Split", both, axis=1, num_outputs=2)
        gated = op("Mul", op("Mul", gate, op("Sigmoid", gate)), up)
        parts = op("MatMul", op("GatherND", stack.weight("down", count, width, hidden), numbers), gated)
        parts = op("Mul", op("Reshape", parts, shape=[-1, chosen, width]), op("Unsqueeze", shares, axes=[2]))
        return op("Reshape", op("ReduceSum", parts, axes=[1], keepdims=0), op("Shape", x))

    return cached_decoder(path, 94, _Stack.linear, mlp, width, 64, 4, 151936)
