"""Exports small models of many families, with random weights: `python exports.py FOLDER [FAMILY-EXPORTER ...]`.

It needs torch, transformers 5, onnxscript and onnxruntime-genai, but not specc. A file that exists is left alone.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers
from torch import nn

LAYERS, WIDTH, HEADS, KV_HEADS, DEPTH = 2, 256, 8, 4, 32
_SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": 512,
    "num_attention_heads": HEADS,
    "vocab_size": 1024,
    "max_position_embeddings": 128,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": KV_HEADS, "head_dim": DEPTH}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
DECODERS = {
    "llama": _GROUPED,
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "phi3": {"num_key_value_heads": KV_HEADS},
    "gemma2": _GROUPED,
    "olmo2": {"num_key_value_heads": KV_HEADS},
    "gpt_neox": {},
    "mixtral": _GROUPED | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": _GROUPED | _ROUTED | {"num_experts": 8, "shared_expert_intermediate_size": 256},
    "glm4_moe": _GROUPED | _ROUTED | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 0},
    "gpt_oss": _GROUPED | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": WIDTH},
}


class Step(nn.Module):
    """A decoder with its cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, positions, past):
        cache = transformers.DynamicCache()
        for index, (key, value) in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(key, value, index)
        logits = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


def mlp(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class LoopedExperts(nn.Module):
    """Each expert picks out its tokens, beside one that all tokens share."""

    def __init__(self, count=8):
        super().__init__()
        self.router, self.shared = nn.Linear(WIDTH, count), mlp(WIDTH, 512, WIDTH)
        self.experts = nn.ModuleList(mlp(WIDTH, 512, WIDTH) for _ in range(count))

    def forward(self, x):
        shares, chosen = self.router(x).softmax(-1).topk(2)
        total = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            token, slot = (chosen == number).nonzero().unbind(1)
            part = expert(x[token]) * shares[token, slot].unsqueeze(1)
            total = total.scatter_add(0, token.unsqueeze(1).expand_as(part), part)
        return x + total + self.shared(x)


class Adapted(nn.Module):
    """A linear layer with an unmerged LoRA adapter."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = nn.Linear(inputs, outputs)
        self.adapter = nn.Sequential(nn.Linear(inputs, 8, bias=False), nn.Linear(8, outputs, bias=False))

    def forward(self, x):
        return self.base(x) + 2 * self.adapter(x)


class Recommender(nn.Module):
    def __init__(self, mode):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 16, mode=mode) for rows in (50000, 9000, 4000, 3000, 20))
        self.top = mlp(16 * len(self.bags), 32, 1)

    def forward(self, ids):
        return self.top(torch.cat([bag(ids[:, index]).relu() for index, bag in enumerate(self.bags)], 1))


def residual_block():
    return nn.Sequential(nn.Conv2d(8, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.SiLU(), nn.Conv2d(64, 8, 3, padding=1))


def stacked(block):
    return lambda: nn.Sequential(*(block() for _ in range(LAYERS)))


_ROWS = torch.ones(4, WIDTH)
OTHERS = {
    "looped_experts": (stacked(LoopedExperts), _ROWS),
    "lora": (stacked(lambda: nn.Sequential(Adapted(WIDTH, 1024), nn.GELU(), Adapted(1024, WIDTH))), _ROWS),
    "group_norm": (stacked(residual_block), torch.ones(4, 8, 16, 16)),
    "bags_sum": (lambda: Recommender("sum"), torch.ones(4, 5, 3, dtype=torch.long)),
    "bags_mean": (lambda: Recommender("mean"), torch.ones(4, 5, 3, dtype=torch.long)),
}
EXPORTS = [
    *(f"{family}-dynamo" for family in DECODERS),
    *(f"{family}-genai_fp32" for family in ("llama", "qwen3", "gemma2", "gpt_oss")),
    *(f"{family}-genai_int4" for family in ("llama", "qwen2", "qwen3")),
    *(f"{family}-{exporter}" for family in OTHERS for exporter in ("script", "dynamo")),
]


def decoder(family):
    config = transformers.AutoConfig.for_model(family, **_SIZES | DECODERS[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        parameter.data += torch.randn_like(parameter) / 10  # equal norms would be merged, and zeros hide a bias
    return model


def by_genai(family, precision, path):
    with tempfile.TemporaryDirectory() as scratch:
        decoder(family).save_pretrained(scratch)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(scratch)
        flags = ["-i", scratch, "-o", path.parent, "-c", f"{scratch}/cache", "-p", precision, "-e", "cpu"]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", *flags]
        subprocess.run([*command, "--extra_options", "hf_token=false"], check=True, stdout=subprocess.DEVNULL)


def decoder_by_dynamo(family, path):
    model = decoder(family)
    model.set_experts_implementation("batched_mm" if "num_experts_per_tok" in DECODERS[family] else "eager")
    names = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
    past = [torch.zeros(2, DECODERS[family].get("num_key_value_heads", HEADS), 5, DEPTH) for _ in names]
    ids, mask, positions = (torch.ones(2, length, dtype=torch.long) for length in (3, 8, 3))
    new = {0: "batch", 1: "seq"}
    torch.onnx.export(
        Step(model).eval(),
        (ids, mask, positions, past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past_key_values.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=(new, {0: "batch", 1: "total"}, new, [{0: "batch", 2: "past"}] * len(names)),
        verbose=False,
    )


def export(name, path):
    family, exporter = name.split("-")
    torch.manual_seed(0)
    if exporter.startswith("genai_"):
        by_genai(family, exporter.removeprefix("genai_"), path)
    elif family in DECODERS:
        decoder_by_dynamo(family, path)
    else:
        (make, x), rows = OTHERS[family], {0: "batch"}
        axes = {"dynamic_shapes": (rows,)} if exporter == "dynamo" else {"dynamic_axes": {"x": rows}}
        torch.onnx.export(make().eval(), (x,), path, input_names=["x"], dynamo=exporter == "dynamo", **axes)


if __name__ == "__main__":
    for wanted in sys.argv[2:] or EXPORTS:
        if not (file := Path(sys.argv[1], wanted, "model.onnx")).exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            export(wanted, file)
