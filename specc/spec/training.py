"""The metadata that makes a model a training step."""

import json

import onnx
from google.protobuf import json_format

from specc.errors import SpeccError
from specc.schemas.training_pb2 import TrainingStep
from specc.source.model import Source

TRAINING_KEY = "specc.training"
FORMAT = 1


def write_training(model: onnx.ModelProto, step: TrainingStep) -> None:
    fields = {"format": FORMAT} | json_format.MessageToDict(step, preserving_proto_field_name=True)
    model.metadata_props.add(key=TRAINING_KEY, value=json.dumps(fields, separators=(",", ":"), ensure_ascii=False))


def carried(step: TrainingStep) -> dict[str, str]:
    """The output that feeds each input of the state."""
    return {each.input: each.output for part in (step.parameters, step.state, step.statistics) for each in part}


def read_training(source: Source) -> TrainingStep | None:
    """`None` for any other model."""
    text = next((entry.value for entry in source.proto.metadata_props if entry.key == TRAINING_KEY), None)
    if text is None:
        return None
    try:
        step = json_format.Parse(text, TrainingStep(), ignore_unknown_fields=True)
    except (json_format.ParseError, ValueError, TypeError) as error:
        raise SpeccError(f"the metadata {TRAINING_KEY} is invalid", str(error)[:200], place=source.place) from None
    if step.format != FORMAT:
        message = f"the training step has format {step.format}, and this specc reads {FORMAT}"
        raise SpeccError(message, "upgrade specc, or make the step again", place=source.place)
    return step
