"""KServe's protocol through Triton's client, and the batching of calls."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import specc
from specc.api.backends import open_backend, open_programs
from specc.runtime.engine import Engine
from specc.serve.engine.calls import Calls
from tests.serve.servers import NAME, served
from tests.sharding import model, values

TABLE, UP, DOWN = values((10, 8)), values((8, 16), seed=1), values((16, 8), seed=2)
LAYERS = "x = Gather(table, ids) a = MatMul(x, up) r = Relu(a) y = MatMul(r, down)"


def expected(ids):
    return np.maximum(TABLE[ids] @ UP, 0) @ DOWN


def bundle_of(folder, text, **plan):
    return specc.compile(model(text, table=TABLE, up=UP, down=DOWN), folder / "bundle", **plan).path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    text = f"""g (int64[n,s] ids, string[n] words, float16[n] h) => (float[n,s,8] y, string[n] same, bool[n] big) {{
        {LAYERS} same = Identity(words) minus = Neg(h) big = Greater(h, minus) }}"""
    spec = {"mesh": {"tp": 2}, "tensors": {"ids": ["tp", None], "y": [None, None, None]}}
    with served(bundle_of(tmp_path_factory.mktemp("any"), text, spec=spec), "--backend", "mpi") as server:
        yield server


def infer(server, ids, is_binary=True):
    feeds = {"ids": np.int64(ids), "words": np.array(["é"] * len(ids), object), "h": np.float16(ids)[:, 0] - 1}
    inputs = [
        triton.InferInput(name, it.shape, np_to_triton_dtype(it.dtype)).set_data_from_numpy(it, is_binary)
        for name, it in feeds.items()
    ]
    outputs = [triton.InferRequestedOutput(name, is_binary) for name in ("y", "same", "big")]
    with triton.InferenceServerClient(server.address.removeprefix("http://")) as client:
        return client.infer(NAME, inputs, outputs=outputs, request_id="7")


@pytest.mark.parametrize("is_binary", [True, False])
def test_triton_s_client_runs_a_model(server, is_binary):
    result = infer(server, ids := [[1, 2], [3, 9], [0, 0], [5, 5]], is_binary)
    np.testing.assert_allclose(result.as_numpy("y"), expected(ids), atol=1e-4)
    assert result.as_numpy("same").tolist() == ["é".encode() if is_binary else "é"] * 4
    assert result.as_numpy("big").tolist() == [False, True, False, True] and result.get_response()["id"] == "7"
    with triton.InferenceServerClient(server.address.removeprefix("http://")) as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(NAME, "1")
        assert client.get_model_metadata(NAME)["outputs"][0] == {"name": "y", "datatype": "FP32", "shape": [-1, -1, 8]}
        assert not client.is_model_ready("other")


def test_an_index_that_fails_on_one_rank_fails_only_its_request(server):
    def attempt(number):
        ids = [[number % 10, 1], [2, 3]]
        if number % 3:
            return np.testing.assert_allclose(infer(server, ids).as_numpy("y"), expected(ids), atol=1e-4)
        ids[number % 2][1] = 10
        with pytest.raises(InferenceServerException, match=r"400.*out of data bounds"):
            return infer(server, ids)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(attempt, range(24)))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"data": [1.5]}, "no array of INT64"),
        ({"data": [2**70]}, "no array of INT64"),
        ({"data": [[1], [2, 3]]}, "no array of INT64"),
        ({"shape": [2**30, 2**30]}, "do not fill"),
        ({"datatype": "INT32"}, "must be int64"),
        ({"name": "other"}, "model has none"),
        ({"parameters": {"binary_data_size": 8}}, "do not fill"),
        ({"parameters": {"shared_memory_region": "x"}}, "not supported"),
    ],
)
def test_a_bad_tensor_is_told_why(server, change, said):
    inputs = [{"name": "ids", "shape": [1, 1], "datatype": "INT64", "data": [1]} | change]
    inputs += [{"name": "words", "shape": [1], "datatype": "BYTES", "data": ["a"]}]
    inputs += [{"name": "h", "shape": [1], "datatype": "FP16", "data": [1]}]
    status, text = server.ask(f"/v2/models/{NAME}/infer", {"inputs": inputs})
    assert status == 400 and said in json.loads(text)["error"]


@pytest.mark.parametrize(
    ("last", "batches"),
    [("Neg(y)", [[0, 2], [1], [3, 4]]), ("Softmax<axis=0>(y)", [[0], [1], [2], [3], [4]])],
    ids=["independent rows", "rows that meet"],
)
def test_calls_of_one_form_share_a_run_only_where_rows_are_independent(tmp_path, last, batches):
    programs = open_programs(
        bundle_of(tmp_path, f"g (int64[n,s] ids) => (float[n,s,8] z) {{ {LAYERS} z = {last} }}", tp=2)
    )
    engine, found = Engine(programs, open_backend("local")), []
    calls, feeds = Calls(programs[0].signature, lambda: engine, 3), [[[1], [2]], [[1, 2]], [[3]], [[10]], [[4]]]
    for number, ids in enumerate(feeds):
        calls.add(number, ["z"], {"ids": np.int64(ids)})
    while calls:
        found.append(calls.next_batch())
        for number, outcome in calls.run(found[-1]).items():
            if number == 3:
                assert isinstance(outcome, specc.SpeccError)
            else:
                np.testing.assert_allclose(outcome, engine.run(["z"], {"ids": np.int64(feeds[number])}), atol=1e-5)
    assert found == batches
