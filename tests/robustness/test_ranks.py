import importlib.util
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.sharding import model

_DIES = """
import os
if os.environ.get("PMI_RANK", os.environ.get("PMIX_RANK")) == "1":
    {}
"""


@pytest.mark.skipif(not importlib.util.find_spec("mpi4py"), reason="the `mpi` extra is not installed")
@pytest.mark.parametrize("how", ["os._exit(1)", "os.kill(os.getpid(), 9)"])
def test_a_rank_that_dies_before_it_joins_ends_the_job(specc_command, monkeypatch, tmp_path, how):
    onnx.save(model("g (float[b,4] x) => (float[b,4] y) { y = Neg(x) }"), "m.onnx")
    np.savez("x.npz", x=np.ones((2, 4), np.float32))
    specc_command("compile m.onnx --dp 2 -o bundle")
    Path("sitecustomize.py").write_text(_DIES.format(how))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("specc.runtime.backends.launch._GRACE_SECONDS", 1)
    status, printed = specc_command("run bundle --inputs x.npz -o y.npz --backend mpi")
    assert (status, "left the others waiting" in printed) == (3, True)
    assert not Path("y.npz").exists()
