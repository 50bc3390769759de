"""Exports a fresh, small GPT-2 in several ways, and trains it with PyTorch: `python torch_gpt2.py FOLDER`."""

import math
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

STEPS = 20


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"vocab_size": 64, "n_positions": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}
        self.model = GPT2LMHeadModel(GPT2Config(**sizes, use_cache=False, attn_implementation="eager"))

    def forward(self, input_ids):
        return self.model(input_ids, attention_mask=torch.ones_like(input_ids)).logits


torch.manual_seed(0)
folder, net, random = Path(sys.argv[1]), Logits().eval(), np.random.default_rng(0)
ids = random.integers(0, 64, (STEPS, 8, 16))
labels = np.where(random.random(ids.shape) < random.random((STEPS, 8, 1)), (ids + 1) % 64, -100)
example, names = (torch.tensor(ids[0]),), {"input_names": ["input_ids"], "output_names": ["logits"]}
for name, optimize in (("dynamo", True), ("unoptimised", False)):
    torch.onnx.export(net, example, folder / f"{name}.onnx", dynamic_shapes=({0: "batch"},), optimize=optimize, **names)
torch.onnx.export(net, example, folder / "script.onnx", dynamo=False, dynamic_axes={"input_ids": [0]}, **names)

optimizer, losses = torch.optim.AdamW(net.parameters(), 0.01), []
for step in range(STEPS):
    share = (step + 1) / 4 if step < 4 else (1 + math.cos(math.pi * (step - 4) / (STEPS - 4))) / 2
    optimizer.param_groups[0]["lr"] = 0.01 * share
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(net(torch.tensor(ids[step])).mT, torch.tensor(labels[step]))
    loss.backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
    optimizer.step()
    losses.append(loss.item())
np.savez(folder / "run.npz", ids=ids, labels=labels, losses=losses, parameters=len(list(net.parameters())))
