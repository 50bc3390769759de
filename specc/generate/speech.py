"""Turning recordings, or Whisper's features, into what a transcription starts from."""

from typing import Any, NamedTuple

import numpy as np

from specc.bundle.read import DTYPES
from specc.errors import UsageError
from specc.generate.audio import Audio, MelSettings, log_mel, mel_settings, read_audio
from specc.generate.interface import Interface
from specc.generate.rows import encoder_inputs, read_rows, taken_inputs
from specc.generate.slots import TextInputs
from specc.generate.text import Text
from specc.generate.whisper import Whisper, is_whisper
from specc.runtime.inputs import Inputs
from specc.schemas.bundle_pb2 import Tensor

_START = "<|startoftranscript|>"
_SMALLEST_MULTILINGUAL = 51865  # tokens. OpenAI tells its models for English alone by their smaller vocabulary.


class Speech(NamedTuple):
    """How a recording is transcribed, in windows of that many frames."""

    whisper: Whisper
    frames: int
    has_timestamps: bool

    @property
    def prompt(self) -> list[int]:
        """A prompt of the length that each window's has."""
        return self.whisper.prompt(self.has_timestamps, min(self.whisper.candidates, default=None))


def speech_of(
    interface: Interface,
    text: Text,
    language: str | None,
    task: str | None,
    audio: Audio | list[Audio] | None,
    inputs: Inputs | None,
) -> list[tuple[TextInputs, Speech]] | None:
    """Returns the features of each recording and how to transcribe them, or `None` if this is no transcription."""
    tensor = features_input(taken_inputs(interface)) if interface.encoder else None
    settings = _settings(text, interface.vocabulary) if tensor else {}
    if tensor is None or (audio is None and (inputs is None or not is_whisper(settings))):
        if audio is not None:
            raise UsageError("this model takes no audio", "--audio is for a Whisper model that has its encoder")
        if language is not None or task is not None:
            raise UsageError("--language and --task are for the speech that a Whisper model takes")
        return None
    whisper, mel = Whisper(settings, language, task, text.fields("config.json")), mel_of(text, tensor)
    if inputs is not None:
        features = [row[tensor.name] for row in read_rows(interface, inputs)]
    else:
        recordings: list[Any] = audio if isinstance(audio, list) else [audio]
        features = [log_mel(read_audio(it, mel.sampling_rate), mel).astype(DTYPES[tensor.dtype]) for it in recordings]
    if not features:
        raise UsageError("the list of recordings is empty")
    found: list[tuple[TextInputs, Speech]] = []
    for each in features:
        if len(each) != mel.feature_size:
            raise UsageError(f"the features have {len(each)} mel bins, but the model takes {mel.feature_size}")
        speech = Speech(whisper, mel.window_frames, whisper.uses_timestamps(each.shape[1] > mel.window_frames))
        found.append(({tensor.name: each}, speech))
    encoder_inputs(interface, text, {tensor.name: np.zeros((mel.feature_size, mel.window_frames), features[0].dtype)})
    return found


def features_input(inputs: list[Tensor]) -> Tensor | None:
    """Returns an encoder's only input, if it can be the features of a recording: [batch, mel bins, frames]."""
    return inputs[0] if len(inputs) == 1 and len(inputs[0].shape) == 3 and "float" in inputs[0].dtype else None


def mel_of(text: Text, features: Tensor) -> MelSettings:
    bins = features.shape[1].size or None
    return mel_settings(text.fields("preprocessor_config.json"), text.fields("config.json"), bins)


def _settings(text: Text, vocabulary: int) -> dict[str, Any]:
    """Returns the model's settings. onnxruntime-genai writes none of Whisper's own, which its tokenizer then gives."""
    settings = text.fields("generation_config.json")
    if is_whisper(settings) or not text.can_decode or _START not in text.tokenizer.special_tokens:
        return settings
    ids = {word: text.tokenizer.id_of(word) for word in text.tokenizer.special_tokens}
    tasks = {task: ids[word] for task in ("transcribe", "translate") if (word := f"<|{task}|>") in ids}
    languages = {word: token for word, token in ids.items() if ids[_START] < token < min(tasks.values(), default=0)}
    is_multilingual = vocabulary >= _SMALLEST_MULTILINGUAL
    choices = {"lang_to_id": languages, "task_to_id": tasks, "task": "transcribe" if "transcribe" in tasks else None}
    return {
        "decoder_start_token_id": ids[_START],
        "eos_token_id": ids.get("<|endoftext|>"),
        "no_timestamps_token_id": ids.get("<|notimestamps|>"),
        "is_multilingual": is_multilingual,
        **(choices if is_multilingual else {}),
    } | settings
