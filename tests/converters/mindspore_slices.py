"""Run with MindSpore: cuts `FOLDER/whole.npz` for 8 ranks by a strategy file, with MindSpore's own loader."""

import sys
from pathlib import Path

import mindspore
import numpy as np
from mindspore.parallel import transform_checkpoints

strategy, folder = sys.argv[1], Path(sys.argv[2])
(folder / "whole/rank_0").mkdir(parents=True)
weights = [{"name": name, "data": mindspore.Tensor(it)} for name, it in np.load(folder / "whole.npz").items()]
mindspore.save_checkpoint(weights, str(folder / "whole/rank_0/net.ckpt"))
transform_checkpoints(str(folder / "whole"), str(folder / "cut"), "net", None, strategy)
for rank in range(8):
    pieces = mindspore.load_checkpoint(str(folder / f"cut/rank_{rank}/net{rank}.ckpt"))
    np.savez(folder / f"rank{rank}.npz", **{name: it.asnumpy() for name, it in pieces.items()})
