"""Turning a caller's prompts and options into requests, which are checked before any rank starts."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from numbers import Integral
from typing import Any, NamedTuple, TypedDict, Unpack

import numpy as np

from specc.errors import SpeccError, UsageError, flag_text, nearest
from specc.files import PathLike
from specc.generate.audio import Audio
from specc.generate.chat import Messages
from specc.generate.config import GenerationConfig, make_config
from specc.generate.interface import Interface
from specc.generate.rows import given_rows, text_inputs
from specc.generate.slots import TextInputs
from specc.generate.speech import Speech, speech_of
from specc.generate.text import Text
from specc.runtime.inputs import Inputs
from specc.runtime.schedule import Program
from specc.source.constant import Array
from specc.source.limits import LONGEST_TEXT
from specc.source.text_files import files_in, with_tokenizer

Prompt = str | Sequence[int] | Messages | Mapping[str, Any]

_NEW_TOKENS = 256
_EMBEDDED = -1  # the token whose embedding the caller gives


class GenerateOptions(TypedDict, total=False):
    """The flags of `specc generate`. `settings` has the names and values of `--setting`."""

    max_new_tokens: int | None
    ignore_eos: bool
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    stop: str | Sequence[str] | None
    seed: int | None
    settings: Mapping[str, Any] | None
    chat: bool | None
    system: str | None
    template_variables: Mapping[str, Any] | None
    audio: "Audio | list[Audio] | None"
    language: str | None
    task: str | None
    inputs: Inputs | None


class Request(NamedTuple):
    """One prompt, and how to answer it. The answer has at most `new_tokens`, and stops at one of the `end_tokens`."""

    prompt: list[int]
    is_chat: bool
    config: GenerationConfig
    new_tokens: int
    end_tokens: Sequence[int]
    inputs: TextInputs = {}  # noqa: RUF012 - nothing changes it
    speech: Speech | None = None
    rules: Callable[[Array, Sequence[int]], Array] | None = None  # changes all logits, given the answer so far
    logprobs: int | None = None  # how many of the likeliest tokens to report with each token's own log-probability
    scores_prompt: bool = False  # the answer starts with the prompt's tokens after its first, for their probabilities
    salt: str = ""  # only requests with the same one reuse each other's state

    @property
    def given_tokens(self) -> list[int]:
        """The prompt without the tokens that stand for embeddings."""
        return [token for token in self.prompt if token != _EMBEDDED]

    @property
    def outline(self) -> list[Any]:
        """What all processes of a job must agree on."""
        speech = self.speech and self.speech.whisper.prompt(self.speech.has_timestamps)
        return [repr([self.prompt, self.config, self.new_tokens, self.end_tokens, speech]), dict(self.inputs)]


def longest_of(interface: Interface, text: Text) -> int:
    return min(filter(None, (interface.longest(), text.longest, LONGEST_TEXT)))


class _Start(NamedTuple):
    """What the decoder starts from for one request."""

    tokens: list[int]
    is_chat: bool = False
    inputs: TextInputs = {}  # noqa: RUF012 - nothing changes it
    speech: Speech | None = None


def make_requests(
    interface: Interface, text: Text, prompts: Prompt | Sequence[Prompt] | None, **options: Unpack[GenerateOptions]
) -> list[Request]:
    """Returns a request for each prompt, recording or row of the inputs."""
    given = _given_settings(options)
    config = make_config(text.settings, given, interface.vocabulary)
    if config.stop_strings and not text.can_decode:
        raise UsageError("stop texts need the model's tokenizer, and the library that reads it")
    starts = _starts(interface, text, config, prompts, options)
    room = _room(interface, text, [start.tokens for start in starts], given.get("max_new_tokens") or 1)
    requests = []
    for ids, is_chat, inputs, speech in starts:
        ends = list(config.eos_token_id)
        # A chat model often ends its turn with the tokenizer's end token, though its settings name only its base's.
        if "eos_token_id" not in given and (is_chat or not ends):
            ends += [token for token in text.end_tokens if token < interface.vocabulary and token not in ends]
        count = min(_new_tokens(config, given, len(ids)), room)
        own = config._replace(max_new_tokens=count, eos_token_id=ends)
        requests.append(Request(ids, is_chat, own, count, [] if options.get("ignore_eos") else ends, inputs, speech))
    return requests


def _starts(
    interface: Interface, text: Text, config: GenerationConfig, prompts: Any, options: GenerateOptions
) -> list[_Start]:
    audio, inputs, decoder = options.get("audio"), options.get("inputs"), interface.decoder
    if sum(each is not None for each in (prompts, audio, inputs)) != 1:
        raise UsageError("give one of --prompt or --token-ids, --audio, and --inputs")
    if prompts is None and (options.get("chat") or options.get("system") is not None):
        raise UsageError("a chat and its system message go with a prompt")
    if (speech := speech_of(interface, text, options.get("language"), options.get("task"), audio, inputs)) is not None:
        return [_Start(each.prompt, inputs=features, speech=each) for features, each in speech]
    if inputs is not None:
        texts = [_Start([], inputs=row) for row in given_rows(interface, text, inputs)]
    else:
        texts = _prompt_starts(interface, text, _as_batch(prompts), options)
    if interface.encoder is None:
        return [
            it._replace(tokens=[_EMBEDDED] * len(it.inputs[decoder.embeddings])) if it.inputs else it for it in texts
        ]
    if not (first := list(config.decoder_start_token_id or config.bos_token_id)):
        fix = f"give {flag_text('--setting', 'decoder_start_token_id=ID')}, or keep the model's settings beside it"
        raise SpeccError("the model's settings do not say which token its decoder starts with", fix)
    return [_Start(first, it.is_chat, it.inputs or text_inputs(interface, text, it.tokens)) for it in texts]


def _prompt_starts(interface: Interface, text: Text, batch: Sequence[Any], options: GenerateOptions) -> list[_Start]:
    if interface.encoder and not interface.decoder.encoder.tokens:
        raise UsageError("this model's encoder takes no text", "give it --audio, or its features with --inputs")
    vocabulary, starts = interface.decoder.encoder.vocabulary or interface.vocabulary, []
    for index, given in enumerate(batch):
        name = f"prompt {index + 1}" if len(batch) > 1 else "the prompt"
        prompt = _with_chat(name, given, text, options)
        ids = prompt if isinstance(prompt[0], Integral) else text.encode(prompt, options.get("template_variables"))
        starts.append(_Start(checked_tokens(name, ids, vocabulary), isinstance(prompt[0], Mapping)))
    return starts


def _given_settings(options: GenerateOptions) -> dict[str, Any]:
    """Returns the settings that the caller gives, of which a flag of its own overrides `settings`."""
    if unknown := options.keys() - GenerateOptions.__annotations__.keys():
        raise UsageError(f'there is no option "{min(unknown)}"', nearest(min(unknown), GenerateOptions.__annotations__))
    if not isinstance(settings := options.get("settings") or {}, Mapping):
        raise UsageError(f"the settings must map names to values, not be {settings!r:.60}")
    flags = {name: value for name, value in options.items() if name in GenerationConfig._fields and value is not None}
    return {**settings, **flags} | ({} if options.get("stop") is None else {"stop_strings": options["stop"]})


def _room(interface: Interface, text: Text, prompts: Sequence[Sequence[int]], count: int) -> int:
    """Returns how many tokens fit after the longest prompt, which must be `count` or more."""
    longest, length = longest_of(interface, text), max(map(len, prompts))
    if length + count > longest:
        is_of_package = interface.is_package and longest == interface.longest()
        raise SpeccError(
            f"a prompt of {length} tokens and {count} new ones are more than the {longest} that the "
            + ("package was exported for" if is_of_package else "model takes"),
            f"give --max-new-tokens {longest - length} or less" if length < longest else "shorten the prompt",
        )
    return longest - length


def _new_tokens(config: GenerationConfig, given: Mapping[str, Any], length: int) -> int:
    """Returns how many tokens the settings allow after a prompt of this length."""
    if config.max_new_tokens and (given.get("max_new_tokens") or not given.get("max_length")):
        return int(config.max_new_tokens)
    if config.max_length is None:
        return _NEW_TOKENS
    if length >= config.max_length:
        raise SpeccError(
            f"a prompt of {length} tokens leaves no room within the max_length of {config.max_length}",
            f"give --max-new-tokens {_NEW_TOKENS}, which takes its place",
        )
    return int(config.max_length) - length


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping | Set) or not isinstance(prompts, Iterable):
        return [prompts]
    batch = list(np.atleast_1d(prompts) if isinstance(prompts, np.ndarray) else prompts)
    return [batch] if all(isinstance(each, Integral | Mapping) for each in batch) else batch


def _with_chat(name: str, prompt: Any, text: Text, options: GenerateOptions) -> Any:
    """Returns the prompt as messages if the chat template applies to it, and else as it is."""
    if isinstance(prompt, Mapping):
        prompt = [prompt]
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence | np.ndarray):
        raise UsageError(f"{name} must be text, token ids or chat messages, not {prompt!r:.60}")
    if not len(prompt):
        raise SpeccError(f"{name} is empty")
    chat, system = options.get("chat"), options.get("system")
    if isinstance(prompt, str) and (chat or (chat is None and (system is not None or text.template))):
        prompt = [{"role": "user", "content": prompt}]
    if all(isinstance(message, Mapping) for message in prompt):
        if not all("role" in message for message in prompt):
            raise UsageError(f'each message of {name} must have a "role"')
        return [*[{"role": "system", "content": system}] * (system is not None), *prompt]
    if system is not None:
        raise UsageError(f"a system message needs the chat template, which is not applied to {name}")
    if not isinstance(prompt, str) and not all(isinstance(token, Integral) for token in prompt):
        raise UsageError(f"{name} must be text, whole token ids or chat messages")
    return prompt


def checked_tokens(name: str, ids: Iterable[int], vocabulary: int) -> list[int]:
    tokens = [int(token) for token in ids]
    if not tokens:
        raise SpeccError(f"{name} is empty: the tokenizer makes no token of it")
    if outside := [token for token in tokens if not 0 <= token < vocabulary]:
        raise SpeccError(f"{name} has the id {outside[0]}, outside the vocabulary of 0 to {vocabulary - 1}")
    return tokens


def open_decoder(programs: Sequence[Program], tokenizer: PathLike | None = None) -> tuple[Interface, Text]:
    """Reads the decoder's interface and text files, and loads no rank."""
    return Interface(programs), open_text(programs, tokenizer)


def open_text(programs: Sequence[Program], tokenizer: PathLike | None) -> Text:
    folder = programs[0].folder
    return Text(with_tokenizer(files_in(folder), tokenizer), str(folder))
