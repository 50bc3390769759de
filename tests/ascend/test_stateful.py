"""The operators of hybrid decoders are exported as plain ones, and compared with onnxruntime's kernels."""

import numpy as np
import pytest

from tests.ascend.helpers import assert_legal_and_equal, nodes
from tests.stateful import FORMS, Form

PACKED = Form(
    "GatedDeltaNet<qk_l2_norm=1>(x, , , , decay, beta, past)", "x[B,T,28] decay[B,T,4] beta[B,T,4] past[B,4,3,4]"
)


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *((name, 5) for name in FORMS),
        *((name, 1) for name in ("convolution", "linear", "gated delta by feature", "delta net")),
        ("gated delta", 131),
        ("gated delta by feature", 19),
    ],
)
def test_each_form(tmp_path, name, tokens):
    source, feeds, _ = FORMS[name].build(tokens)
    assert_legal_and_equal(tmp_path, source, feeds)


def test_packed_heads(tmp_path):
    assert_legal_and_equal(tmp_path, *PACKED.build()[:2])


@pytest.mark.parametrize("decays", [[0], [-3e4, -1e-3, -1e-2, -0.1, -np.inf, -1e-3, -1e-3, -1e-3]])
def test_a_repeated_token_and_steep_decays_lose_no_digits(tmp_path, decays):
    source, feeds, _ = FORMS["gated delta"].build(
        64,
        k=lambda k: np.full_like(k, 0.5),
        beta=np.ones_like,
        decay=lambda decay: np.zeros_like(decay) + np.resize(np.float32(decays), (64, 1)),
    )
    assert len(nodes(assert_legal_and_equal(tmp_path, source, feeds))) < 90
