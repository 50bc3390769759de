"""Whisper's prompt, timestamp rules and windows. Text is below 4, and the timestamps start at 20."""

import numpy as np
import pytest

import specc
from specc.generate.whisper import Whisper, is_whisper

BARE = {"decoder_start_token_id": 5, "eos_token_id": 4}
ENGLISH = BARE | {"no_timestamps_token_id": 19, "forced_decoder_ids": [[1, 19]], "is_multilingual": False}
SETTINGS = BARE | {
    "lang_to_id": {"<|de|>": 7, "<|en|>": 6},
    "task_to_id": {"translate": 8, "transcribe": 9},
    "forced_decoder_ids": [[1, None], [2, 9]],
    "no_timestamps_token_id": 19,
    "max_initial_timestamp_index": 1,
}


def test_only_whisper_s_own_settings_mark_it():
    assert list(map(is_whisper, [SETTINGS, ENGLISH, BARE])) == [True, True, False]


@pytest.mark.parametrize(
    ("settings", "choices", "candidates", "prompt"),
    [
        (SETTINGS, {}, [6, 7], [5, 6, 9, 19]),
        (SETTINGS, {"task": "translate"}, [6, 7], [5, 6, 8, 19]),
        *((SETTINGS, {"language": name}, [], [5, 7, 9, 19]) for name in ("de", "<|de|>", "German")),
        (SETTINGS | {"language": "german", "task": "translate"}, {}, [], [5, 7, 8, 19]),
        (SETTINGS | {"forced_decoder_ids": None}, {}, [6, 7], [5, 6, 19]),
        (ENGLISH, {}, [], [5, 19]),
        (ENGLISH, {"language": "English", "task": "transcribe"}, [], [5, 19]),
        (BARE, {}, [], [5]),
        (BARE, {"config": {"forced_decoder_ids": [[1, 7], [2, 9]]}}, [], [5, 7, 9]),
    ],
)
def test_prompts(settings, choices, candidates, prompt):
    whisper, detected = Whisper(settings, **choices), min(candidates, default=None)
    assert (whisper.candidates, whisper.prompt(False, detected)) == (candidates, prompt)
    assert whisper.prompt(True, detected) == [token for token in prompt if token != 19]


@pytest.mark.parametrize(
    ("settings", "choices", "said"),
    [
        (SETTINGS, {"language": "Germen"}, 'nearest: "german"'),
        (SETTINGS, {"language": "French"}, 'no language "French"'),
        (SETTINGS, {"task": "translit"}, 'nearest: "translate"'),
        (ENGLISH, {"language": "de"}, "only transcribes English"),
        (BARE, {"language": "de"}, "lang_to_id is not set"),
        (BARE, {"task": "translate"}, "task_to_id is not set"),
        (BARE | {"lang_to_id": ["de"]}, {}, "lang_to_id must be"),
        (BARE | {"forced_decoder_ids": [[1, 7], [3, 9]]}, {}, "forced_decoder_ids must be"),
        ({}, {}, "decoder_start_token_id is not set"),
    ],
)
def test_bad_choices_and_settings_are_refused(settings, choices, said):
    with pytest.raises(specc.SpeccError, match=said):
        Whisper(settings, **choices)


def test_long_audio_needs_timestamps():
    assert [Whisper(SETTINGS).uses_timestamps(is_long) for is_long in (False, True)] == [False, True]
    assert Whisper(SETTINGS | {"return_timestamps": True}).uses_timestamps(False)
    with pytest.raises(specc.SpeccError, match="needs no_timestamps_token_id"):
        Whisper(BARE).uses_timestamps(True)


@pytest.mark.parametrize(
    ("tokens", "time_logit", "allowed"),
    [
        ([], -9, [20, 21]),
        ([21], 9, range(19)),
        ([21, 1], -9, [*range(19), 22, 23, 24]),
        ([21, 1], -1, [22, 23, 24]),  # three timestamps outweigh a token that is more likely than each
        ([21, 1, 23], -9, [*range(4, 19), 23, 24]),
        ([21, 1, 23, 23], 9, range(19)),
    ],
)
def test_timestamp_rules(tokens, time_logit, allowed):
    logits = Whisper(SETTINGS).apply_timestamp_rules(np.array([0] * 20 + [time_logit] * 5), tokens)
    assert np.flatnonzero(np.isfinite(logits)).tolist() == list(allowed)


@pytest.mark.parametrize(
    ("tokens", "kept", "frames"),
    [
        ([], 0, 100),
        ([20, 1, 2], 3, 100),
        ([20, 1, 23, 24, 2, 30], 6, 100),
        ([20, 1, 23, 24, 2], 4, 6),
        ([20, 1, 23, 23, 2, 30, 31], 7, 20),
        ([20, 20, 1], 3, 100),  # transformers would not advance
    ],
)
def test_a_window_ends_at_its_last_closed_segment(tokens, kept, frames):
    assert Whisper(SETTINGS).finish_window(tokens, 100) == (tokens[:kept], frames)
