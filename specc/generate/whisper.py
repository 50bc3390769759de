"""Whisper's conventions as transformers has them: the prompt, the timestamp rules, and the windows of long audio."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from specc.errors import SpeccError, UsageError, nearest
from specc.source.constant import Array

_FRAMES_PER_TIMESTAMP = 2  # the stride of the encoder's convolutions

# The languages' English names and codes are those of OpenAI's Whisper.
_NAMES = """
    afrikaans=af, albanian=sq, amharic=am, arabic=ar, armenian=hy, assamese=as, azerbaijani=az, bashkir=ba, basque=eu,
    belarusian=be, bengali=bn, bosnian=bs, breton=br, bulgarian=bg, burmese=my, cantonese=yue, castilian=es, catalan=ca,
    chinese=zh, croatian=hr, czech=cs, danish=da, dutch=nl, english=en, estonian=et, faroese=fo, finnish=fi, flemish=nl,
    french=fr, galician=gl, georgian=ka, german=de, greek=el, gujarati=gu, haitian=ht, haitian creole=ht, hausa=ha,
    hawaiian=haw, hebrew=he, hindi=hi, hungarian=hu, icelandic=is, indonesian=id, italian=it, japanese=ja, javanese=jw,
    kannada=kn, kazakh=kk, khmer=km, korean=ko, lao=lo, latin=la, latvian=lv, letzeburgesch=lb, lingala=ln,
    lithuanian=lt, luxembourgish=lb, macedonian=mk, malagasy=mg, malay=ms, malayalam=ml, maltese=mt, mandarin=zh,
    maori=mi, marathi=mr, moldavian=ro, moldovan=ro, mongolian=mn, myanmar=my, nepali=ne, norwegian=no, nynorsk=nn,
    occitan=oc, panjabi=pa, pashto=ps, persian=fa, polish=pl, portuguese=pt, punjabi=pa, pushto=ps, romanian=ro,
    russian=ru, sanskrit=sa, serbian=sr, shona=sn, sindhi=sd, sinhala=si, sinhalese=si, slovak=sk, slovenian=sl,
    somali=so, spanish=es, sundanese=su, swahili=sw, swedish=sv, tagalog=tl, tajik=tg, tamil=ta, tatar=tt, telugu=te,
    thai=th, tibetan=bo, turkish=tr, turkmen=tk, ukrainian=uk, urdu=ur, uzbek=uz, valencian=ca, vietnamese=vi, welsh=cy,
    yiddish=yi, yoruba=yo
"""
_CODES = dict(entry.strip().split("=") for entry in _NAMES.split(","))
_UPDATE = "give the model a current generation_config.json, such as that of the Whisper model that it comes from"


def is_whisper(settings: Mapping[str, Any]) -> bool:
    """Says whether the fields of a `generation_config.json` have any of Whisper's own."""
    return any(settings.get(name) is not None for name in ("lang_to_id", "task_to_id", "no_timestamps_token_id"))


class Whisper:
    """The conventions of one transcription. `settings` are the fields of `generation_config.json`.

    `language` and `task` are the caller's choices, which go before the model's. `config` has the fields of
    `config.json`, where older models keep their start token and `forced_decoder_ids`. Errors name `place`.
    """

    def __init__(
        self,
        settings: Mapping[str, Any],
        language: str | None = None,
        task: str | None = None,
        config: Mapping[str, Any] | None = None,
        place: str = "generation_config.json",
    ) -> None:
        inherited = {name: (config or {}).get(name) for name in ("decoder_start_token_id", "forced_decoder_ids")}
        given = [*inherited.items(), *settings.items()]
        self._settings, self._place = {name: value for name, value in given if value is not None}, place
        self._check()
        is_multilingual = self._settings.get("is_multilingual", True)
        self._languages: dict[str, int] = self._settings.get("lang_to_id", {})
        self._no_timestamps: int | None = self._settings.get("no_timestamps_token_id")
        language = self._settings.get("language") if language is None else language
        task = self._settings.get("task") if task is None else task
        if not is_multilingual:
            _require_english(language, task)
            language = task = None
        self._prompt = self._opening(language, task)
        self.arguments = self._settings, language, task  # which make the same conventions again

    @property
    def candidates(self) -> list[int]:
        """The language tokens, in rising order, if the language must be detected; otherwise none.

        The detected one has the highest logit after the start token alone, in the first window.
        """
        return sorted(self._languages.values()) if self._prompt[1] is None else []

    @property
    def start_token(self) -> int:
        return int(self._settings["decoder_start_token_id"])

    def uses_timestamps(self, is_long: bool) -> bool:
        """Says whether timestamps are on: where the model asks for them, and for audio longer than one window."""
        if not is_long and not self._settings.get("return_timestamps"):
            return False
        if self._no_timestamps is None:
            subject = "audio longer than the model's window" if is_long else "return_timestamps"
            raise SpeccError(f"{subject} needs no_timestamps_token_id, which is not set", _UPDATE, place=self._place)
        return True

    def prompt(self, timestamps: bool, detected: int | None = None) -> list[int]:
        """Returns the tokens that every window starts with. `detected` is the best of the `candidates`, if any."""
        start, language, *rest = self._prompt
        tokens = [start, detected if language is None else language, *rest]
        last = [] if timestamps else [self._no_timestamps]
        tokens = [token for token in tokens if token != self._no_timestamps] + last
        return [token for token in tokens if token is not None]

    def language_token(self, language: str) -> int:
        """Returns the token of a language that is given as "de", "<|de|>" or "German"."""
        if not self._languages:
            raise UsageError("a language cannot be chosen, since lang_to_id is not set", _UPDATE, place=self._place)
        tokens = {_plain(word): token for word, token in self._languages.items()}
        tokens |= {name: tokens[code] for name, code in _CODES.items() if code in tokens}
        if _plain(language) not in tokens:
            raise UsageError(f'the model has no language "{language}"', nearest(_plain(language), tokens))
        return tokens[_plain(language)]

    def apply_timestamp_rules(self, logits: Array, tokens: Sequence[int]) -> Array:
        """Returns the whole vocabulary's logits without those that may not follow the window's new `tokens`.

        A segment is text between two timestamps, and time never runs back. Other bans must be applied before these.
        """
        assert self._no_timestamps is not None
        logits, first = np.array(logits, np.float32), self._no_timestamps + 1
        logits[self._no_timestamps] = -np.inf
        times = [token for token in tokens if token >= first]
        ends_with_time = bool(tokens) and tokens[-1] >= first
        has_closed = ends_with_time and len(tokens) > 1 and tokens[-2] < first
        if not tokens:
            logits[:first] = -np.inf
            logits[first + self._settings.get("max_initial_timestamp_index", len(logits)) + 1 :] = -np.inf
        elif has_closed:  # the next segment may open at the same time, and the text tokens lie below the end token
            logits[: np.min(self._settings.get("eos_token_id") or self._settings.get("bos_token_id", 0))] = -np.inf
            logits[first : times[-1]] = -np.inf
        elif ends_with_time:
            logits[first:] = -np.inf
        elif times:
            logits[first : times[-1] + 1] = -np.inf
        if np.logaddexp.reduce(logits[first:], dtype=np.float64) > logits[:first].max():
            logits[:first] = -np.inf  # all timestamps together are more likely than any other token
        return logits

    def finish_window(self, tokens: Sequence[int], frames: int) -> tuple[list[int], int]:
        """Returns the tokens that are kept, and how many frames later the next window starts, which is never 0.

        `tokens` are the window's new ones without the end token, and `frames` counts its frames without padding.
        A last segment that is not closed is dropped, and the next window starts where the one before it closed.
        """
        first = np.inf if self._no_timestamps is None else self._no_timestamps + 1
        is_time = [token >= first for token in tokens]
        joints = [index for index, pair in enumerate(pairwise(is_time)) if all(pair)]
        if not joints or is_time[-2:] == [False, True] or tokens[joints[-1]] == first:
            return list(tokens), max(frames, 1)
        return list(tokens[: joints[-1] + 2]), int(tokens[joints[-1]] - first) * _FRAMES_PER_TIMESTAMP

    def _opening(self, language: str | None, task: str | None) -> list[int | None]:
        """Returns the start token, the language token or `None` where it is not known, and the tokens after it."""
        if language is None and task is None:
            forced = self._settings.get("forced_decoder_ids", [])
            is_a_prompt = forced and forced[0][0] == 1
            return [self.start_token, *([token for _, token in forced] if is_a_prompt else [None])]
        tokens = [self.start_token, None if language is None else self.language_token(language)]
        tasks = self._settings.get("task_to_id", {})
        if task is None:
            return [*tokens, tasks.get("transcribe")]
        if not tasks:
            raise UsageError("a task cannot be chosen, since task_to_id is not set", _UPDATE, place=self._place)
        if _plain(task) not in tasks:
            raise UsageError(f'the model has no task "{task}"', nearest(_plain(task), tasks))
        return [*tokens, tasks[_plain(task)]]

    def _check(self) -> None:
        if "decoder_start_token_id" not in self._settings:
            raise SpeccError("decoder_start_token_id is not set", _UPDATE, place=self._place)
        for names, (allowed, is_allowed) in _RULES.items():
            for name in names.split():
                if name in self._settings and not is_allowed(self._settings[name]):
                    raise SpeccError(f"{name} must be {allowed}, not {self._settings[name]!r:.60}", place=self._place)


def _plain(choice: str) -> str:
    return str(choice).strip().lower().removeprefix("<|").removesuffix("|>")


def _require_english(language: str | None, task: str | None) -> None:
    """Refuses any choice but what a model for English does anyway."""
    if _plain(language or "en") not in ("en", "english") or _plain(task or "transcribe") != "transcribe":
        raise UsageError("this model only transcribes English", "for other languages, use a multilingual model")


def _is_id(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _is_forced(pairs: Any) -> bool:
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        return False
    places = [place for place, _ in pairs]
    has_no_gap = places[:1] != [1] or places == list(range(1, len(places) + 1))
    return has_no_gap and all(token is None or _is_id(token) for _, token in pairs)


_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "decoder_start_token_id no_timestamps_token_id max_initial_timestamp_index": ("a whole number from 0 up", _is_id),
    "lang_to_id task_to_id": ("an object of ids", lambda x: isinstance(x, dict) and all(map(_is_id, x.values()))),
    "forced_decoder_ids": ("pairs of a position and an id, for the positions 1, 2 and so on", _is_forced),
    "language task": ("a name", lambda x: isinstance(x, str)),
}
