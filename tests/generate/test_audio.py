"""Reading recordings, and Whisper's features of them."""

import sys
import wave

import numpy as np
import pytest

import specc
from specc.generate.audio import MelSettings, log_mel, mel_settings, read_audio


def tone(rate, seconds=0.25):
    return (0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def save_wav(path, pcm, rate):
    with wave.open(str(path), "wb") as file:
        file.setparams((pcm.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(pcm.astype("<i2").tobytes())
    return path


def save_encoded(path, codec, seconds=0.25):
    av = pytest.importorskip("av")
    frame = av.AudioFrame.from_ndarray(tone(48000, seconds)[None], "flt", "mono")
    frame.sample_rate = 48000
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, 48000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


# The numbers are WhisperFeatureExtractor's: two single values, the last frame's largest, the mean and the deviation.
@pytest.mark.parametrize(
    ("count", "bins", "frames", "numbers"),
    [
        (4000, 80, 100, [0.60583, 0.08851, -0.55315, -0.47814, 0.28983]),
        (40123, 80, 250, [0.60583, 0.08851, 1.23697, -0.43781, 0.37674]),
        (40123, 128, 250, [0.53008, 0.73928, 1.32863, -0.40716, 0.34082]),
    ],
)
def test_features_are_those_of_transformers(count, bins, frames, numbers):
    chirp = (0.5 * np.sin(np.arange(count) ** 2 / 3e4)).astype(np.float32)
    mel = log_mel(chirp, MelSettings(bins, chunk_length=1))
    assert (mel.shape, mel.dtype) == ((bins, frames), np.float32)
    np.testing.assert_allclose([mel[0, 0], mel[9, 5], mel[:, -1].max(), mel.mean(), mel.std()], numbers, atol=1e-4)


def test_settings_come_from_the_preprocessor_then_the_model_then_the_caller():
    sources = [({"feature_size": 4}, {"num_mel_bins": 5}, 6), ({}, {"num_mel_bins": 5}, 6), ({}, {}, 6), ({},)]
    assert [mel_settings(*own).feature_size for own in sources] == [4, 5, 6, 80]
    assert mel_settings({"chunk_length": 2.0}).window_frames == 200
    for fields in ({"hop_length": 0}, {"n_fft": "400"}, {"feature_extractor_type": "Wav2Vec2FeatureExtractor"}):
        with pytest.raises(specc.SpeccError, match=r"preprocessor_config\.json"):
            mel_settings(fields)


@pytest.mark.parametrize(
    "samples",
    [[-1.0, 0.0, 0.5], np.uint8([0, 128, 192]), np.int32([-(2**31), 0, 2**30]), [[-1.0, -1.0], [1, -1], [1, 0]]],
)
def test_samples_become_mono_floats(samples):
    mono = read_audio((samples, 8000), 8000)
    assert (mono.tolist(), mono.dtype) == ([-1, 0, 0.5], np.float32)


def test_a_file_and_its_samples_are_resampled_alike(tmp_path):
    pytest.importorskip("av")
    pcm = np.int16(tone(44100)[:, None] * [49152, 16384])
    for source in (save_wav(tmp_path / "a:é%d.mp3", pcm, 44100), (pcm, 44100)):
        np.testing.assert_allclose(read_audio(source, 16000)[50:-50], tone(16000)[50:-50], atol=1e-3)


@pytest.mark.parametrize(("name", "codec"), [("a.m4a", "aac"), ("a.webm", "libopus"), ("a.flac", "flac")])
def test_compressed_files(tmp_path, name, codec):
    samples = read_audio(save_encoded(tmp_path / name, codec), 16000)
    assert np.abs(np.fft.rfft(samples, 16000)).argmax() == pytest.approx(440, abs=1)


def test_joined_files_are_read_and_a_damaged_one_is_refused(tmp_path):
    path = save_encoded(tmp_path / "a.mp3", "mp3", seconds=2)
    path.write_bytes(path.read_bytes() * 2)
    with pytest.warns(specc.SpeccWarning, match="packets cannot be decoded"):
        assert len(read_audio(path, 16000)) == pytest.approx(64000, rel=0.05)
    path = save_encoded(tmp_path / "a.flac", "flac")
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(specc.SpeccError, match="damaged"):
        read_audio(path, 16000)


def test_bad_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_encoded(tmp_path / "a.flac", "flac")
    save_wav(tmp_path / "long.wav", np.zeros((5 * 3600, 1)), 1)
    save_wav(tmp_path / "none.wav", np.zeros((0, 1)), 8000)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.flac\n")
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.flac\n#EXT-X-ENDLIST\n")
    faults = {"long.wav": "longer than 4 hours", "none.wav": "no samples", "empty.wav": "is empty"}
    faults |= {"list.wav": "no audio", "list.m3u8": "no audio", "file:a.flac": "No such file", ".": "directory"}
    for name, said in faults.items():
        with pytest.raises(specc.SpeccError, match=said):
            read_audio(name, 16000)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (([], 8000), "no samples"),
        (([0.0, np.nan], 8000), "NaN"),
        (([1e300], 8000), "infinite"),
        (([1, 2], 8000), "not int64"),
        ((np.zeros((2, 8000)), 8000), r"not \[2, 8000\]"),
        ((8000, [0.0]), "the rate after the samples"),
        ((np.zeros(5 * 3600), 1), "longer than 4 hours"),
        (np.zeros(5), "a pair of samples and their rate"),
    ],
)
def test_bad_samples_are_refused(source, said):
    with pytest.raises(specc.SpeccError, match=said):
        read_audio(source, 8000)


def test_the_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(specc.OutsideError, match="pip install av"):
        read_audio("a.wav", 16000)
