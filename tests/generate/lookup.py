"""A decoder whose logits are looked up by the last token, so that a test can work out every answer."""

import json

import numpy as np
import onnx

from tests.sharding import model


def save_lookup(folder, table, **files):
    """Each row of `table` has the logits after one token. Saves `files` as JSON, and gives the model's path."""
    n = len(table)
    source = model(
        f"""g (int64[b,s] ids, float[b,1,p,{n}] past) => (float[b,s,{n}] logits, float[b,1,t,{n}] present) {{
            x = Gather(hot, ids) new = Unsqueeze(x, one) present = Concat<axis=2>(past, new) logits = MatMul(x, table)
        }}""",
        hot=np.eye(n, dtype=np.float32),
        table=np.float32(table),
        one=[1],
    )
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(source, folder / "model.onnx")
    for name, fields in files.items():
        (folder / f"{name}.json").write_text(json.dumps(fields))
    return folder / "model.onnx"
