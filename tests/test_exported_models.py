"""Real exports, with only a flag. Opt in with `SPECC_MODELS=folder scripts/test -m opt_in`."""

import numpy as np
import pytest

import specc
from tests.decoders import assert_greedy
from tests.sharding import shard

pytestmark = [pytest.mark.opt_in, pytest.mark.filterwarnings("ignore:.*would divide them")]

EXPORTERS = ["script", "dynamo"]
MINILM = ["minilm", "minilm_float16", "minilm_int4", "minilm_fused"]


def compiled(folder, name, **options):
    feeds = dict(np.load(folder / f"{name.split('_')[0]}.npz"))
    # With a cache of unit noise, the source's own logits move by more than the tolerance when a last bit changes.
    feeds = {key: feed * np.float32(0.1) if key.startswith("past") else feed for key, feed in feeds.items()}
    return shard(folder / f"{name}.onnx", feeds, **options)


@pytest.mark.parametrize(
    ("name", "tp", "reductions", "share"),
    [
        *((f"gpt2_{exporter}", tp, 13, 1.1 / tp) for exporter in EXPORTERS for tp in (2, 4)),
        *((f"vit_{exporter}", tp, 24, 1.1 / tp) for exporter in EXPORTERS for tp in (2, 4)),
        *((f"llama_{exporter}", tp, 61, 1.1 / min(tp, 3)) for exporter in EXPORTERS for tp in (2, 3, 4)),
        *((f"resnet_{exporter}", 2, 16, 0.7) for exporter in EXPORTERS),
        *((name, tp, 13, 1.1 / tp) for name in MINILM for tp in (2, 4, 5)),
        *(("minilm_int8", tp, 25, 1.1 / tp) for tp in (2, 4, 5)),
    ],
)
def test_tensor_parallelism(exported_models, name, tp, reductions, share):
    sharded = compiled(exported_models, name, tp=tp)
    assert sharded.collectives == {"AllReduce": reductions}
    assert sharded.weight_share <= share


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_data_parallelism(exported_models, exporter):
    assert compiled(exported_models, f"resnet_{exporter}", dp=2).collectives == {}


@pytest.mark.parametrize("pp", [2, 3])
@pytest.mark.parametrize("name", [f"{name}_{exporter}" for name in ("gpt2", "llama") for exporter in EXPORTERS])
def test_only_the_hidden_state_crosses_a_cut(exported_models, name, pp):
    sent = compiled(exported_models, name, pp=pp).plan.collectives
    assert [(each.op, each.source) for each in sent] == [
        ("Send", f"[batch, seq, {768 if 'gpt2' in name else 576}]")
    ] * (pp - 1)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_real_decoder_generates_the_unsharded_model_s_tokens(exported_models, exporter, tmp_path):
    source, prompts = exported_models / f"llama_{exporter}.onnx", [[504, 3575, 282, 4649, 314], [504, 1789]]
    with specc.Generator(specc.compile(source, tmp_path / "bundle", tp=3)) as generator:
        assert_greedy(source, prompts, generator.generate(prompts, max_new_tokens=20).tokens)
