"""Finding the model among the files of a folder or a repository."""

import shlex
from collections.abc import Sequence

from specc.errors import SpeccError

_MOST_LISTED = 8


def only_model(files: Sequence[str], place: str, origin: str) -> str:
    """`origin` is what an exporter would call the place."""
    visible = sorted(file for file in files if not any(part.startswith(".") for part in file.split("/")))
    models = [file for file in visible if file.endswith(".onnx")]
    if len(models) == 1:
        return models[0]
    if models:
        more = [f"and {len(models) - _MOST_LISTED} more"] * (len(models) > _MOST_LISTED)
        names = [shlex.quote(f"{place.rstrip('/')}/{file}") for file in models[:_MOST_LISTED]]
        raise SpeccError(f"this holds {len(models)} ONNX models; name one", *names, *more, place=place)
    if not any(file.endswith(".safetensors") for file in visible):
        raise SpeccError("this holds no .onnx file", place=place)
    builder = f"python -m onnxruntime_genai.models.builder {'-i' if origin == place else '-m'} {shlex.quote(origin)}"
    raise SpeccError(
        "this holds safetensors, which are weights without a graph; convert them to ONNX first",
        f"a decoder, after `pip install onnxruntime-genai torch transformers`: {builder} -p fp32 -e cpu -o onnx",
        f"any other, after `pip install optimum-onnx`: optimum-cli export onnx --model {shlex.quote(origin)} onnx",
        place=place,
    )
