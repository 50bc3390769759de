"""Stacks of equal layers, of which export legalises only a few. Each package must be the one that whole graphs give."""

import warnings

import numpy as np
import pytest

import specc
from specc.ascend.legalise import stack
from specc.ascend.package import write
from specc.ascend.package.repeat import whole_steps
from tests.ascend.helpers import SOC, model, normal
from tests.decoders import PROMPTS, assert_greedy, grouped, in_float16, plain
from tests.runtime.bundles import edit_manifest
from tests.sharding import assert_equal

LAYERS, ODD = 10, 5
LAYER = """m$ = LayerNormalization<epsilon=0.001>(h$, gain$) u$ = MatMul(m$, up$) s$ = Mul(u$, scale$) r$ = Tanh(s$)
    d$ = MatMul(r$, down$) e$ = Sub(d$, x) h$+ = Add(h$, e$) """
SPEC = {"mesh": {"tp": 2}, "tensors": {"up*": [None, "tp"], "down*": ["tp", None]}}


def layers(layer=LAYER, odd=("", ""), count=LAYERS, rows=3, outputs="", end="y = Neg(h$)", **weights):
    """`$` is a layer's number. `odd` is a text to replace in one layer of the middle, and its replacement."""
    texts = [*(layer.replace(*odd) if n == ODD else layer for n in range(count)), end]
    body = "".join(text.replace("$+", str(n + 1)).replace("$", str(n)) for n, text in enumerate(texts))
    shapes = {"gain": (16,), "up": (16, 32), "down": (32, 16)}
    own = {f"{name}{n}": normal(*shape, seed=n) / 4 for name, shape in shapes.items() for n in range(count)}
    own |= {f"scale{n}": np.array(0.5, np.float32) for n in range(count)}
    signature = f"g (float[{rows},16] x) => (float[{rows},16] y{outputs})"
    return model(f"{signature} {{ h0 = Relu(x) {body} }}", **own | weights)


@pytest.fixture
def export(tmp_path, monkeypatch):
    """Exports `tmp_path/package`, compares it with that of whole graphs, and returns how many layers were copied."""

    def contents(name, options):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            folder = specc.export(tmp_path / "bundle", tmp_path / name, **{"soc": SOC, "build": False} | options).path
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        return files, [str(it.message) for it in caught]

    def run(source, plan=None, edit=None, **options):
        copied = [0]

        def counting(found, *others):
            steps = whole_steps(found, *others)
            copied.append(found.dropped)
            return steps

        specc.compile(source, tmp_path / "bundle", **plan or {"spec": SPEC})
        if edit:
            edit_manifest(tmp_path / "bundle", edit)
        monkeypatch.setattr(write, "whole_steps", counting)
        shortened = contents("package", options)
        monkeypatch.setattr(stack, "_FEWEST_LAYERS", 1 << 20)
        assert shortened == contents("whole", options)
        return copied[-1]

    return run


def test_equal_layers_are_copied_with_their_own_weights(export, tmp_path):
    source = layers(count=20)
    assert export(source) == 14  # the first two reach back further for `x`, and four more are kept
    assert_equal(tmp_path / "package", source, {"x": normal(3, 16)})


def test_layers_that_alternate_are_copied_in_pairs(export):
    assert export(layers(count=20, **{f"scale{n}": np.array(2, np.float32) for n in range(0, 20, 2)})) == 5


def test_each_layer_keeps_its_output(export):
    assert export(layers(outputs="".join(f", float[3,16] e{n}" for n in range(LAYERS))))


def test_ranges_are_copied_after_padding(export):
    assert export(layers(rows="n", end="y = Softmax<axis=0>(h$)"), dim={"n": "1~40"}, max_variants=2)


@pytest.mark.parametrize(
    "source", [grouped(LAYERS), in_float16(grouped(LAYERS)), plain(LAYERS)], ids=["grouped", "float16", "plain"]
)
def test_a_decoder_s_layers_keep_their_caches(export, tmp_path, source):
    assert export(source, {"tp": 2}, max_length=16)
    with specc.Generator(tmp_path / "package") as generator:
        tokens = generator.generate(PROMPTS[:1], max_new_tokens=3, ignore_eos=True).tokens
    assert_greedy(source, PROMPTS[:1], tokens, slack=5e-2)


@pytest.mark.parametrize(
    "change",
    [
        {"odd": ("Tanh", "Relu")},
        {"odd": ("0.001", "0.002")},
        {"odd": ("Sub(d$, x)", "Sub(x, d$)")},
        {"odd": ("Sub(d$, x)", "Sub(d$, h0)")},
        {"odd": ("Add(h$, e$)", "Add(m$, e$)")},
        {"odd": ("gain$", "gain2")},
        {f"scale{ODD}": np.array(0.25, np.float32)},
        {f"up{ODD}": normal(16, 64), f"down{ODD}": normal(64, 16)},
        {"outputs": f", float[3,16] e{ODD}"},
        {"end": f"y = Add(h$, e{ODD})"},
    ],
    ids=["operator", "attribute", "order", "shared", "wiring", "tied", "constant", "shape", "output", "read later"],
)
def test_a_layer_that_differs_is_not_copied(export, change):
    assert not export(layers(**change))


def test_a_layer_that_differs_ends_the_stack(export):
    assert 0 < export(layers(count=20, odd=("Tanh", "Relu"))) < 20 - ODD - 4


def test_a_cache_that_the_manifest_describes_otherwise_is_not_copied(export):
    def edit(manifest):
        next(it for it in manifest["inputs"] if it["name"] == f"past_k{ODD}")["shape"][2]["symbol"] = "other"

    assert not export(grouped(LAYERS), {"tp": 2}, edit, max_length=16)


@pytest.mark.parametrize("use", ["w$ = Exp(more$) e$ = Sub(d$, w$)", "e$ = PRelu(d$, more$)"], ids=["folded", "stored"])
def test_layers_whose_weights_are_read_are_not_copied(export, use):
    more = {f"more{n}": np.full(16, 1 + (n == ODD), np.float32) for n in range(LAYERS)}
    assert not export(layers(LAYER.replace("e$ = Sub(d$, x)", use), **more))


def test_a_warning_counts_the_nodes_of_every_layer(export):
    on_host = "text$ = Cast<to=8>(d$) number$ = Cast<to=1>(text$) e$ = Sub(number$, x)"
    assert not export(layers(LAYER.replace("e$ = Sub(d$, x)", on_host)))


@pytest.mark.parametrize(
    "options",
    [{"weights": "constants"}, {"keep_dtype": "Tanh_*"}, {"soc": "Ascend310P3", "weights": "inputs"}],
    ids=["constants", "kept by name", "narrowed"],
)
def test_settings_that_tell_layers_apart(export, options):
    assert not export(layers(), **options)
