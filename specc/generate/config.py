"""The generation settings: the model's own, as transformers reads them, with the caller's on top."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

from specc.errors import SpeccError, UsageError, flag_text, nearest
from specc.source.text_files import TextFiles, read_json


class GenerationConfig(NamedTuple):
    """The settings of one request, with the names and the defaults of transformers' class."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    eos_token_id: Sequence[int] = ()
    stop_strings: Sequence[str] = ()
    decoder_start_token_id: Sequence[int] = ()
    bos_token_id: Sequence[int] = ()
    # What changes the logits, whether or not a token is drawn.
    sequence_bias: Sequence[tuple[Sequence[int], float]] = ()
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Sequence[Sequence[int]] = ()
    forced_bos_token_id: Sequence[int] = ()
    forced_eos_token_id: Sequence[int] = ()
    exponential_decay_length_penalty: Sequence[float] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    # How a token is drawn.
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    seed: int | None = None
    # Beam search.
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool | str = False


class Stored(NamedTuple):
    """A setting's value, and the model's file that gives it."""

    value: Any
    file: str


# Settings that would change the answer and are not carried out, each with the value that turns it off.
_UNSUPPORTED = {
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
    **dict.fromkeys(["constraints", "force_words_ids", "dola_layers", "top_h", "watermarking_config", "max_time"]),
}
_NOT_STORED = ("presence_penalty", "frequency_penalty")  # they are OpenAI's, and transformers passes them over
_MOST_BEAMS = 64
_MOST_STOPS, _LONGEST_STOP = 64, 256
_OF_DRAWING = ("temperature", "top_k", "top_p", "top_h", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")
_TOKEN_LISTS = (
    "eos_token_id",
    "decoder_start_token_id",
    "bos_token_id",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "suppress_tokens",
    "begin_suppress_tokens",
)


def stored_settings(files: TextFiles) -> dict[str, Stored]:
    """Reads `generation_config.json`, then `genai_config.json` for what that leaves out.

    `config.json` counts last, and only where there is no `generation_config.json`.
    """
    genai, config = read_json(files, "genai_config.json"), read_json(files, "config.json")
    parts = [config.get("text_config"), config] if "generation_config.json" not in files else []
    sections = [
        *(("config.json", part) for part in parts if isinstance(part, dict)),
        ("genai_config.json", _from_genai(genai)),
        ("generation_config.json", read_json(files, "generation_config.json")),
    ]
    return {
        name: Stored(section[name], str(files[file]))
        for file, section in sections
        for name in (*GenerationConfig._fields, *_UNSUPPORTED)
        if section.get(name) is not None and name not in _NOT_STORED and (name != "seed" or file == "genai_config.json")
    }


def _from_genai(genai: Mapping[str, Any]) -> dict[str, Any]:
    """Translates to transformers' meanings. The builder's `max_length` only repeats the model's limit."""
    model, search = (part if isinstance(part := genai.get(key), dict) else {} for key in ("model", "search"))
    settings = search | {"eos_token_id": model.get("eos_token_id"), "seed": search.get("random_seed")}
    settings["decoder_start_token_id"] = model.get("decoder_start_token_id")
    unset = {"max_length": (0, model.get("context_length")), "top_p": (0,), "seed": (-1,)}
    return {name: value for name, value in settings.items() if value not in unset.get(name, ())}


def make_config(stored: Mapping[str, Stored], given: Mapping[str, Any], vocabulary: int) -> GenerationConfig:
    """Checks and joins the model's settings and the `given` ones, among which `None` unsets the model's.

    Giving a setting of drawing turns sampling on. Ids beyond the vocabulary are dropped where they can never occur.
    """
    if unknown := given.keys() - {*GenerationConfig._fields, *_UNSUPPORTED}:
        name = min(map(str, unknown))
        raise UsageError(f'there is no setting "{name}"', nearest(name, GenerationConfig._fields))
    values = {name: value for name, value in given.items() if value is not None}
    for name, value in values.items():
        if fault := _fault(name, value, vocabulary):
            raise UsageError(f"{name} {fault}")
    if "do_sample" not in values and not values.keys().isdisjoint(_OF_DRAWING):
        values["do_sample"] = True
    for name, (value, file) in _in_force(stored, dict(given) | values).items():
        if fault := _fault(name, value, vocabulary):
            off = flag_text("--setting", f"{name}={json.dumps(_UNSUPPORTED.get(name))}")
            raise SpeccError(f"{name} {fault}", f"to generate without it, give {off}", place=file)
        values[name] = value
    for name in values.keys() & _TOKEN_LISTS:
        values[name] = [int(token) for token in _listed(values[name]) if 0 <= token < vocabulary]
    values["stop_strings"] = _listed(values.get("stop_strings", ()))
    if values.get("temperature") == 0 or values.get("top_k") == 1:
        values["do_sample"] = False
    if values.get("do_sample") and values.get("num_beams", 1) > 1:
        fix = "give --setting num_beams=1 to draw tokens, or --setting do_sample=false to search"
        raise UsageError("specc cannot draw the tokens of a beam search", fix)
    return GenerationConfig(**{name: value for name, value in values.items() if name not in _UNSUPPORTED})


def _in_force(stored: Mapping[str, Stored], given: Mapping[str, Any]) -> dict[str, Stored]:
    """Returns the model's settings that the caller does not override, by name or by another way of choosing."""
    unused, is_greedy = set(given), given.get("temperature") == 0
    if is_greedy:
        unused |= {"num_beams", "num_beam_groups", "num_return_sequences", "penalty_alpha"}
    if is_greedy or not given.get("do_sample", "do_sample" in stored and stored["do_sample"].value):
        unused |= {*_OF_DRAWING}
    elif given.get("do_sample"):  # these values are other ways to say that the model is greedy
        unused |= {name for name, (value, _) in stored.items() if (name, value) in [("top_k", 1), ("temperature", 0)]}
    return {name: setting for name, setting in stored.items() if name not in unused}


def _fault(name: str, value: Any, vocabulary: int) -> str | None:
    """Says what is wrong with a setting's value, if anything is."""
    if name in _UNSUPPORTED:
        return None if value in (_UNSUPPORTED[name], []) else f"is {value!r:.60}, which specc cannot carry out"
    allowed, is_allowed = next(rule for names, rule in _rules(vocabulary).items() if name in names.split())
    return None if is_allowed(value) else f"must be {allowed}, not {value!r:.60}"


def _rules(vocabulary: int) -> dict[str, tuple[str, Callable[[Any], bool]]]:
    """Returns, for each group of settings, the values that it takes in words and as a test."""

    def is_sequence(x: Any) -> bool:
        return _is_list(x, lambda token: _is_whole(token, 0) and token < vocabulary) and len(x) > 0

    ids = f"ids from 0 to {vocabulary - 1}"
    return {
        "max_new_tokens max_length": ("a whole number from 1 up", lambda x: _is_whole(x, 1)),
        "min_new_tokens min_length no_repeat_ngram_size top_k seed": (
            "a whole number from 0 up",
            lambda x: _is_whole(x, 0),
        ),
        "num_beams": (f"a whole number from 1 to {_MOST_BEAMS}", lambda x: _is_whole(x, 1) and x <= _MOST_BEAMS),
        "length_penalty": ("a number", _is_number),
        "early_stopping": ('true, false or "never"', lambda x: isinstance(x, bool) or x == "never"),
        "do_sample": ("true or false", lambda x: isinstance(x, bool)),
        "temperature": ("0 or more", lambda x: _is_number(x, 0)),
        "repetition_penalty": ("above 0", lambda x: _is_number(x, 0) and x > 0),
        "presence_penalty frequency_penalty": ("from -2 to 2", lambda x: _is_number(x, -2, 2)),
        "stop_strings": (
            f"up to {_MOST_STOPS} texts of 1 to {_LONGEST_STOP} characters",
            lambda x: _is_list(_listed(x), _is_stop) and len(_listed(x)) <= _MOST_STOPS,
        ),
        "top_p min_p typical_p epsilon_cutoff eta_cutoff": ("from 0 to 1", lambda x: _is_number(x, 0, 1)),
        "eos_token_id bos_token_id decoder_start_token_id suppress_tokens begin_suppress_tokens": (
            "ids",
            lambda x: _is_list(_listed(x), _is_whole),
        ),
        "forced_bos_token_id forced_eos_token_id": (ids, lambda x: is_sequence(_listed(x))),
        "bad_words_ids": (f"lists of {ids}", lambda x: _is_list(x, is_sequence)),
        "sequence_bias": (
            f"pairs of a list of {ids} and a number",
            lambda x: _is_list(x, lambda pair: _is_pair(pair, is_sequence, lambda bias: isinstance(bias, Real))),
        ),
        "exponential_decay_length_penalty": ("a length and a factor", lambda x: _is_pair(x, _is_whole, _is_number)),
    }


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _is_list(value: Any, is_item: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and all(map(is_item, value))


def _is_pair(value: Any, is_first: Callable[[Any], bool], is_second: Callable[[Any], bool]) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and is_first(value[0]) and is_second(value[1])


def _is_stop(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= _LONGEST_STOP


def _is_whole(value: Any, least: float = -math.inf) -> bool:
    return isinstance(value, Integral) and int(value) >= least


def _is_number(value: Any, least: float = -math.inf, most: float = math.inf) -> bool:
    return isinstance(value, Real) and least <= float(value) <= most and math.isfinite(value)
