import numpy as np
import onnxruntime
import pytest

import specc
from specc.verification.equal import gap

pytestmark = pytest.mark.opt_in


@pytest.mark.filterwarnings("error:.*gathered and split again")
def test_llama_generates_with_its_cache_on_the_ranks(exported_models, tmp_path):
    model = exported_models / "llama_dynamo.onnx"
    specc.compile(model, tmp_path / "bundle", tp=3)
    peer = onnxruntime.InferenceSession(model)
    presents = [output.name for output in peer.get_outputs()[1:]]
    carry = {name: name.replace("present", "past_key_values") for name in presents}
    session = specc.Session(tmp_path / "bundle", carry=carry)

    ids, seen = np.array([[504, 3575, 282], [1348, 314, 253]]), 0
    cache = {name: np.zeros((2, 3, 0, 64), np.float32) for name in carry.values()}
    for step in range(4):
        positions = np.tile(np.arange(seen, seen := seen + ids.shape[1]), (2, 1))
        feeds = {"input_ids": ids, "attention_mask": np.ones((2, seen), np.int64), "position_ids": positions}
        want, *kept = peer.run(None, feeds | cache)
        (got,) = session.run(None, feeds if step else feeds | cache)
        assert not gap(got, want, 1e-4).cause
        ids, cache = want[:, -1:].argmax(-1), dict(zip(carry.values(), kept, strict=True))
    assert not gap(session.fetch(presents[-1]), kept[-1], 1e-4).cause
