import numpy as np
import onnx
import pytest

import specc
from tests.strategy.helpers import preset_predictions

pytestmark = [pytest.mark.opt_in, pytest.mark.filterwarnings("ignore::specc.SpeccWarning")]

BATCH = 8


def inputs_for(path):
    """The exported sample, repeated to a batch of 8, and the lengths that it gives the symbolic dimensions."""
    feeds, lengths = {}, {}
    with np.load(path.with_name(f"{path.stem.partition('_')[0]}.npz")) as sample:
        for info in onnx.load(path, load_external_data=False).graph.input:
            array = np.resize(sample[info.name], (BATCH, *sample[info.name].shape[1:]))
            feeds[info.name] = array / 10 if "past" in info.name else array  # a large random cache magnifies rounding
            dims = zip(info.type.tensor_type.shape.dim, array.shape, strict=True)
            lengths |= {dim.dim_param: length for dim, length in dims if dim.dim_param.isidentifier()}
    return feeds, lengths


@pytest.mark.parametrize("is_limited", [False, True])
@pytest.mark.parametrize("devices", [2, 4, 8])
@pytest.mark.parametrize("name", ["minilm", "resnet_script", "vit_dynamo", "gpt2_dynamo", "llama_dynamo"])
def test_the_plan_is_right_fits_and_is_no_dearer_than_any_preset(exported_models, tmp_path, name, devices, is_limited):
    path = exported_models / f"{name}.onnx"
    feeds, lengths = inputs_for(path)
    whole = specc.check(path, devices=1, dim=lengths).as_dict()["weight_bytes"][0]
    limit = int(0.95 * whole) if is_limited else 2**36
    bundle = specc.compile(path, tmp_path / "bundle", auto=True, devices=devices, memory=limit, dim=lengths)
    found, presets = bundle.plan.predicted, preset_predictions(path, devices, dim=lengths)
    best = min((each.latency_seconds for each in presets.values() if each.memory_bytes <= limit), default=np.inf)
    print(f"{name} on {bundle.plan.as_dict()['mesh']}: {found.latency_seconds:.3g} s, and the best preset {best:.3g} s")
    assert found.memory_bytes <= limit
    assert found.latency_seconds <= best * 1.0002
    specc.verify(bundle, path, feeds)
