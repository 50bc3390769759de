import dataclasses
import itertools
import warnings

import specc
from specc.cost.hardware import Link
from specc.cost.profiles import DEFAULT, profile_text
from tests.sharding import model

# So slow that the tests' small tensors are worth splitting and moving, some of the time.
SLOW = dataclasses.replace(
    DEFAULT,
    name="slow",
    matrix_flops=1e7,
    functions_per_second=1e6,
    memory_bandwidth=2e7,
    inside_host=Link(2e-5, 4e6),
    between_hosts=Link(2e-4, 4e5),
)


def profile(folder, hardware=SLOW, **changes):
    path = folder / "hardware.json"
    path.write_text(profile_text(dataclasses.replace(hardware, **changes)))
    return path


def mlp(layers, rows=8, width=32, hidden=64):
    """Residual blocks."""
    lines, weights = [], {}
    for index in range(layers):
        weights |= {f"up{index}": (width, hidden), f"down{index}": (hidden, width)}
        lines.append(
            f"a{index} = MatMul(x{index}, up{index}) b{index} = Tanh(a{index}) c{index} = MatMul(b{index}, down{index})"
            f" x{index + 1} = Add(x{index}, c{index})"
        )
    shape = f"float[{rows},{width}]"
    return model(f"g ({shape} x0) => ({shape} x{layers}) {{ {' '.join(lines)} }}", **weights)


def preset_predictions(source, devices, **options):
    """Of every `--pp`, `--dp` and `--tp` that compiles."""
    found = {}
    for counts in itertools.product(range(1, devices + 1), repeat=3):
        if counts[0] * counts[1] * counts[2] == devices:
            flags = {flag: count for flag, count in zip(("pp", "dp", "tp"), counts, strict=True) if count > 1}
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", specc.SpeccWarning)
                try:
                    found[counts] = specc.check(source, **flags, **options).predicted
                except specc.SpeccError as error:
                    assert "too little work" in str(error)
    return found
