"""The commands that turn a model's safetensors into ONNX."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

_DECODER = "CausalLM$|LMHeadModel$"
# Optimum's task for each kind of class in transformers. It cannot find the task of a local folder by itself.
_TASKS = {
    "^WhisperForConditional|SpeechSeq2Seq$": "automatic-speech-recognition-with-past",
    "^VisionEncoderDecoder": "image-to-text-with-past",
    "ConditionalGeneration$|MTModel$|WithLMHeadModel$": "text2text-generation-with-past",
    _DECODER: "text-generation-with-past",
    "SequenceClassification$": "text-classification",
    "TokenClassification$": "token-classification",
    "QuestionAnswering$": "question-answering",
    "MaskedLM$": "fill-mask",
    "ImageClassification$": "image-classification",
    "AudioClassification$": "audio-classification",
    "ObjectDetection$": "object-detection",
    "CTC$": "automatic-speech-recognition",
}


def converting_commands(config: Mapping[str, Any], origin: str, is_local: bool) -> list[str]:
    """Returns a line for each exporter that suits the model, given the fields of its `config.json`."""
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else ""
    task = next((task for pattern, task in _TASKS.items() if re.search(pattern, name)), "feature-extraction")
    has_encoder, model = bool(config.get("is_encoder_decoder")), shlex.quote(origin)
    flag = f" --task {task}" if is_local or task.endswith("-with-past") else ""
    optimum = f"pip install optimum-onnx && optimum-cli export onnx --model {model}{flag} onnx"
    builder = (
        "pip install onnxruntime-genai torch transformers && python -m onnxruntime_genai.models.builder "
        f"{'-i' if is_local else '-m'} {model} -p fp32 -e cpu -o onnx --extra_options hf_token=false"
    )
    if not name:
        return [f"a decoder: {builder}", f"any other: {optimum}"]
    if has_encoder or not re.search(f"{_DECODER}|ConditionalGeneration$", name):
        return [optimum]
    if re.search(_DECODER, name):
        return [builder, f"or, if that exporter lacks the architecture: {optimum}"]
    return [builder]  # the decoder of a model that also takes images
