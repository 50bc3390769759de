"""`verify`, on inputs that it makes itself, must refuse every mutant that changes a result on inputs like real ones."""

from collections import Counter

import numpy as np
import pytest

import specc
from specc.verification.equal import gap
from tests.published.files import FILES
from tests.published.mutants import KINDS, mutants
from tests.test_minilm import sentences

pytestmark = pytest.mark.filterwarnings("ignore::specc.SpeccWarning")


def page(height, width):
    """Lines of dark strokes on white, which PaddleOCR takes for text."""
    strokes = np.random.default_rng(0).random((2, 1, height // 4, width // 2)).repeat(4, 2).repeat(2, 3) < 0.45
    return {"x": np.where(strokes & (np.arange(height)[:, None] % 48 // 16 == 1), -1, 1).repeat(3, 1).astype("f")}


def vowel(rate):
    tone = sum(np.sin(np.arange(288 * rate // 8000) * 2 * np.pi * 130 * n / rate) / n for n in range(1, 9))
    return {"input": np.float32([tone, tone / 9]) / 4, "state": np.zeros((2, 2, 128), "f"), "sr": np.array(rate)}


def prompt():
    cache = {
        f"past_key_values.{n}.{part}": np.zeros((1, 3, 0, 64), "f") for n in range(30) for part in ("key", "value")
    }
    return {"input_ids": np.array([[504, 3575, 282, 40000, 314]]), "attention_mask": np.ones((1, 5), int), **cache}


def text():
    return {"bytes": np.frombuffer((__doc__ * 40).encode()[:4096], np.uint8).astype(np.int32).reshape(2, 2048)}


def outputs(bundle, samples):
    try:
        session = specc.Session(bundle, optimize=False)
        return [output for feeds in samples for output in session.run(None, feeds)]
    except specc.SpeccError:
        return None


def catch_mutants(folder, model, samples, most, **options):
    """How many of each kind changed a result."""
    bundle, caught = specc.compile(model, folder / "bundle", **options).path, Counter()
    right = outputs(bundle, samples)
    assert right
    for name, broken in mutants(bundle, most):
        with broken:
            if gap(outputs(bundle, samples), right, 1e-4).cause:
                with pytest.raises(specc.SpeccError, match=r"differs|does not run") as error:
                    print(name, specc.verify(bundle, model))
                assert "damaged" not in str(error.value)
                caught[name.partition(":")[0]] += 1
    print(dict(caught))
    return caught


@pytest.mark.parametrize("most", [1, pytest.param(12, marks=pytest.mark.opt_in)])
def test_minilm(tmp_path, minilm, most):
    assert len(catch_mutants(tmp_path, minilm, [sentences(4, 9)], most, tp=2)) == len(KINDS)


@pytest.mark.opt_in
@pytest.mark.parametrize(
    ("name", "samples", "options"),
    [
        ("detector", [page(96, 160)], {"dp": 2}),
        ("detector", [page(96, 160)], {"tp": 2}),
        ("recogniser", [page(48, 160)], {"tp": 2}),
        ("classifier", [page(48, 192)], {"tp": 2}),
        ("magika", [text()], {"tp": 2}),
        ("silero", [vowel(8000), vowel(16000)], {"dp": 2}),
        ("smollm2_int4", [prompt()], {"tp": 2}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_published_files(tmp_path, name, samples, options):
    assert catch_mutants(tmp_path, FILES[name](), samples, 3 if "smol" in name else 12, **options)
