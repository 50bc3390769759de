"""From a recording to the log-mel features that Whisper reads."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from io import BufferedReader
from itertools import chain, groupby
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from specc.errors import OutsideError, SpeccError, UsageError, warn
from specc.files import PathLike
from specc.source.constant import Array

Audio = PathLike | tuple[ArrayLike, int]

_LONGEST_SECONDS = 4 * 3600
_HIGHEST_RATE = 1_000_000
_MOST_CHANNELS = 64
_LOUDEST = 2.0**31  # no scale of PCM goes further, and the square of far more would overflow
_MOST_SKIPPED = 0.01  # the share of the packets that may be unreadable
_SAMPLES_AT_ONCE = 1 << 16
_FRAMES_AT_ONCE = 128
_FRAMES_A_PRODUCT = 8  # a larger product starts BLAS's threads, which is slow while the ranks hold the cores

# These are FFmpeg's readers of files that hold their own sound. With no protocol, none can open another file or a URL.
_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,nistsphere,ogg,tta,voc,w64,wav,wv"
)
_OPEN_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}


class MelSettings(NamedTuple):
    """The settings of the features, with the names and the defaults of transformers' `WhisperFeatureExtractor`."""

    feature_size: int = 80
    sampling_rate: int = 16000
    hop_length: int = 160
    n_fft: int = 400
    chunk_length: int = 30

    @property
    def window_frames(self) -> int:
        """How many frames the encoder reads at once."""
        return self.chunk_length * self.sampling_rate // self.hop_length


def mel_settings(
    preprocessor: Mapping[str, Any], config: Mapping[str, Any] | None = None, bins: int | None = None
) -> MelSettings:
    """Reads the fields of `preprocessor_config.json`. Without a `feature_size`, `config.json` or `bins` gives it."""
    fields = [("feature_size", bins), ("feature_size", (config or {}).get("num_mel_bins")), *preprocessor.items()]
    values = {name: value for name, value in fields if name in MelSettings._fields and value is not None}
    place = "preprocessor_config.json"
    if (kind := preprocessor.get("feature_extractor_type")) not in (None, "WhisperFeatureExtractor"):
        raise SpeccError(f"specc makes only Whisper's features, and not those of {kind!r:.60}", place=place)
    highest = MelSettings(1024, _HIGHEST_RATE, 1 << 14, 1 << 14, 3600)._asdict()
    for name, value in values.items():
        if not _is_count(value, highest[name]):
            raise SpeccError(f"{name} must be a whole number from 1 to {highest[name]}, not {value!r:.60}", place=place)
    return MelSettings(**{name: int(value) for name, value in values.items()})


def read_audio(source: Audio, rate: int) -> Array:
    """Returns the mean of a recording's channels as float32 samples at this rate.

    `source` is the path of a sound or video file, or a pair of samples and their rate. Samples have the shape
    `[frames]` or `[frames, channels]`, and are floats from -1 to 1 or integer PCM.
    """
    if isinstance(source, str | os.PathLike):
        place = os.fspath(source)
        samples = _read_file(place, rate)
    elif isinstance(source, tuple | list) and len(source) == 2:
        place = ""
        samples = _read_samples(source[0], source[1], rate)
    else:
        raise UsageError(f"audio must be a path, or a pair of samples and their rate, not {type(source).__name__}")
    if not samples.size:
        raise SpeccError("the audio has no samples", place=place)
    if not -_LOUDEST <= samples.min() <= samples.max() <= _LOUDEST:
        raise SpeccError("the audio has samples that are NaN, infinite or far beyond -1 to 1", place=place)
    return samples


def log_mel(samples: Array, settings: MelSettings) -> Array:
    """Returns Whisper's features as `[mel bins, frames]`. Audio shorter than one window gets silence at its end."""
    size, hop = settings.n_fft, settings.hop_length
    if (lacking := settings.chunk_length * settings.sampling_rate - len(samples)) > 0:
        samples = np.pad(samples, (0, lacking))
    count = (len(samples) - size % 2) // hop
    window, filters = np.hanning(size + 1)[:-1], _mel_filters(settings)
    features = np.empty((settings.feature_size, count), np.float32)
    for first in range(0, count, _FRAMES_AT_ONCE):
        start = first * hop - size // 2
        piece = _mirrored(samples, start, start + (_FRAMES_AT_ONCE - 1) * hop + size).astype(np.float64)
        spectra = np.fft.rfft(sliding_window_view(piece, size)[::hop] * window)
        powers = np.square(np.abs(spectra.astype(np.complex64)))
        mels = powers.reshape(-1, _FRAMES_A_PRODUCT, len(filters)) @ filters
        features[:, first : first + _FRAMES_AT_ONCE] = mels.reshape(_FRAMES_AT_ONCE, -1)[: count - first].T
    np.log10(np.maximum(features, 1e-10, out=features), out=features)
    np.maximum(features, features.max(initial=-10) - 8, out=features)
    features += 4
    features /= 4
    return features


def _mirrored(samples: Array, start: int, stop: int) -> Array:
    """Returns a range of the samples, which are reflected where it reaches beyond their ends."""
    if start >= 0 and stop <= len(samples):
        return samples[start:stop]
    last = len(samples) - 1
    mirrored: Array = samples.take(last - np.abs(last - np.abs(np.arange(start, stop))), mode="clip")
    return mirrored


@cache
def _mel_filters(settings: MelSettings) -> Array:
    """Returns the filters as `[frequencies, mel bins]`: triangles of equal area, up to 8 kHz.

    They are evenly spaced on Slaney's scale, which is linear up to 15 mel at 1 kHz, and logarithmic above.
    """
    growth = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / growth, settings.feature_size + 2)
    corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * growth))
    hertz = np.linspace(0, settings.sampling_rate // 2, settings.n_fft // 2 + 1)
    triangles = sliding_window_view(corners, 3)
    filters = [np.interp(hertz, own, [0, 2 / (own[2] - own[0]), 0]) for own in triangles]
    return np.stack(filters, axis=1, dtype=np.float32)


def decode_audio(file: BufferedReader, rate: int, longest: int, place: str) -> Array:
    """Returns the mean of the channels of an open file, at this rate. It may last `longest` seconds."""
    av = _pyav()
    if not file.peek(1):
        raise SpeccError("this file is empty", place=place)
    try:
        with av.open(file, container_options=_OPEN_OPTIONS, metadata_errors="replace") as container:
            if (stream := container.streams.best("audio")) is None:
                raise SpeccError("this file has no sound", place=place)
            _check_length((container.duration or 0) / av.time_base, longest, place)
            return _resampled(_decoded(container.demux(stream), place), rate, longest, place)
    except av.FFmpegError as error:
        formats = "specc reads WAV, FLAC, MP3, M4A, Ogg, WebM and most other sound and video files, but no playlist"
        raise SpeccError("this is no audio, or it is damaged", error.strerror, formats, place=place) from None


def _read_file(path: str, rate: int) -> Array:
    _pyav()  # a missing library is told first
    try:
        with Path(path).open("rb") as file:
            return decode_audio(file, rate, _LONGEST_SECONDS, path)
    except (OSError, ValueError) as error:
        fix = ["audio is read only from files, so download it first"] if "://" in path else []
        raise SpeccError(f"cannot read this audio: {getattr(error, 'strerror', error)}", *fix, place=path) from None


def _decoded(packets: Iterable[Any], path: str) -> Iterator[Any]:
    """Yields the packets' frames. A few may be unreadable, as the tags are between MP3 files that were joined."""
    count = skipped = 0
    for packet in packets:
        count += 1
        try:
            yield from packet.decode()
        except _pyav().InvalidDataError:
            skipped += 1
    cause = f"{skipped} of its {count} packets cannot be decoded"
    if skipped > count * _MOST_SKIPPED:
        raise SpeccError(f"this audio is damaged: {cause}", place=path)
    if skipped:
        warn(f"{path}: {cause}, so a moment of sound may be missing")


def _read_samples(given: ArrayLike, own_rate: Any, rate: int) -> Array:
    if not _is_count(own_rate, _HIGHEST_RATE):
        rates = f"a whole number from 1 to {_HIGHEST_RATE}"
        raise UsageError(f"the rate after the samples must be {rates}, not {own_rate!r:.60}")
    try:
        samples = np.asarray(given)
    except ValueError:
        raise UsageError("the samples must be an array, but their rows differ in length") from None
    if samples.dtype.kind != "f" and (samples.dtype.kind not in "iu" or samples.itemsize > 4):
        raise UsageError(f"the samples must be floats, or PCM of 8, 16 or 32 bits, not {samples.dtype}")
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and not 0 < samples.shape[1] <= _MOST_CHANNELS):
        shapes = f"[frames] or [frames, channels] with 1 to {_MOST_CHANNELS} channels"
        raise UsageError(f"the samples must have the shape {shapes}, not {list(samples.shape)}")
    _check_length(len(samples) / own_rate, _LONGEST_SECONDS, "")
    mono = _mono(samples)
    return mono if own_rate == rate else _resampled(_as_frames(mono, int(own_rate)), rate, _LONGEST_SECONDS, "")


def _mono(samples: Array) -> Array:
    """Returns the mean of the channels as float32, with integer PCM scaled to the range from -1 to 1."""
    with np.errstate(over="ignore", invalid="ignore"):  # read_audio reports what is not finite
        mono: Array = samples.astype(np.float32) if samples.ndim == 1 else samples.T.mean(0, np.float32)
    if samples.dtype.kind != "f":
        mono /= 1 << (8 * samples.itemsize - 1)
        mono -= samples.dtype.kind == "u"
    return mono


def _as_frames(mono: Array, rate: int) -> Iterator[Any]:
    for start in range(0, len(mono), _SAMPLES_AT_ONCE):
        frame = _pyav().AudioFrame.from_ndarray(mono[None, start : start + _SAMPLES_AT_ONCE], "flt", "mono")
        frame.sample_rate = rate
        yield frame


def _resampled(frames: Iterable[Any], rate: int, longest: int, place: str) -> Array:
    """Joins PyAV's frames as mono samples at this rate. A stream may change its own rate and channels midway."""
    joined = bytearray()
    for _, alike in groupby(frames, lambda frame: (frame.sample_rate, frame.format.name, frame.layout.name)):
        resampler = _pyav().AudioResampler("flt", rate=rate, frame_size=_SAMPLES_AT_ONCE)
        for block in chain.from_iterable(map(resampler.resample, chain(alike, [None]))):
            joined += _mono(block.to_ndarray().reshape(block.samples, -1)).tobytes()
            _check_length(len(joined) / np.float32().itemsize / rate, longest, place)
    return np.frombuffer(joined, np.float32)


def _check_length(seconds: float, longest: int, place: str) -> None:
    if seconds > longest:
        limit = f"{longest // 60} minutes" if longest % 3600 else f"{longest // 3600} hours"
        raise SpeccError(f"the audio is longer than {limit}", "cut it into parts", place=place)


def _is_count(value: Any, highest: int) -> bool:
    return isinstance(value, Real) and 1 <= float(value) <= highest and float(value).is_integer()


def _pyav() -> Any:
    try:
        import av
    except ImportError:
        raise OutsideError("reading and resampling audio needs PyAV", "install it: pip install av") from None
    return av
