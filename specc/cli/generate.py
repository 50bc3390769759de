"""Generate text from a decoder, and from its encoder if it has one."""

import argparse
import json
import re
import sys
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from specc.cli.options import add_dump_passes, add_json, add_tokenizer, length, positive
from specc.cli.ranks import add_backend, add_decoder_tuning, compile_first, interruption, on_ranks
from specc.errors import UsageError, printable

if TYPE_CHECKING:
    from specc.generate.interface import Interface
    from specc.generate.request import Request
    from specc.generate.text import Text
    from specc.generate.transcript import Token

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_backend(parser, takes_model=True)
    parser.add_argument("--prompt", dest="prompts", action="append", metavar="TEXT", help="several make one batch")
    parser.add_argument(
        "--token-ids", dest="prompts", action="append", type=_ids, metavar="1,2,3", help="a prompt as ids"
    )
    parser.add_argument("--audio", action="append", metavar="FILE", help="speech for Whisper, in any common format")
    parser.add_argument("--language", metavar="NAME", help="of the speech, such as de or German (default: detected)")
    parser.add_argument("--task", metavar="NAME", help="transcribe, or translate into English (default: transcribe)")
    parser.add_argument(
        "--inputs", metavar="X.npz", help="a row for each text, of an encoder's inputs or of embeddings"
    )
    parser.add_argument(
        "--max-new-tokens", type=positive, metavar="N", help="for each prompt (default: the model's setting, or 256)"
    )
    parser.add_argument("--stop", action="append", metavar="TEXT", help="end the answer before this text")
    parser.add_argument("--ignore-eos", action="store_true", help="go on after an end token")
    parser.add_argument(
        "--chat", action=argparse.BooleanOptionalAction, help="apply the chat template (default: if there is one)"
    )
    parser.add_argument("--system", metavar="TEXT", help="the chat's system message")
    add_tokenizer(parser, "the bundle's")
    sampling = parser.add_argument_group(
        "sampling", "Flags override the model's settings, and each of the first three turns sampling on."
    )
    sampling.add_argument(
        "--temperature", type=float, metavar="T", help="divide the logits by T; 0 takes the likeliest token"
    )
    sampling.add_argument(
        "--top-k",
        type=length,
        metavar="K",
        help="draw from the K likeliest tokens, or with 0 from all (default: the model's setting, or 50)",
    )
    sampling.add_argument(
        "--top-p", type=float, metavar="P", help="draw from the fewest tokens whose probability reaches P"
    )
    sampling.add_argument(
        "--repetition-penalty", type=float, metavar="X", help="above 1, make the text's tokens less likely"
    )
    sampling.add_argument(
        "--presence-penalty", type=float, metavar="X", help="take X from the logit of each token that the answer has"
    )
    sampling.add_argument(
        "--frequency-penalty", type=float, metavar="X", help="take X from it for each time that the answer has it"
    )
    sampling.add_argument("--seed", type=length, metavar="N", help="draw the same tokens again")
    sampling.add_argument(
        "--setting",
        dest="settings",
        action="append",
        type=_setting,
        metavar="NAME=JSON",
        help="a setting of generation_config.json, such as min_p=0.1; null unsets the model's",
    )
    add_decoder_tuning(parser)
    add_dump_passes(parser)
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    from specc.runtime.backends.launch import is_launched

    if not (args.prompts or args.audio or args.inputs):
        raise UsageError("give --prompt or --token-ids", "a model with an encoder may take --audio or --inputs instead")
    compile_first(args)
    if not is_launched():
        _, text, _ = _prepare(args)
        if text.can_decode:
            text.tokenizer.decode([])  # so that a damaged tokenizer is told before the work, and not after it
        del text
    on_ranks(args, partial(_work, args))


def _prepare(args: argparse.Namespace) -> "tuple[Interface, Text, list[Request]]":
    from specc.api.backends import open_programs
    from specc.generate.request import GenerateOptions, make_requests, open_decoder

    interface, text = open_decoder(open_programs(args.bundle), args.tokenizer)
    options: Any = {key: getattr(args, key, None) for key in GenerateOptions.__annotations__}
    with closing(text):
        return (
            interface,
            text,
            make_requests(interface, text, args.prompts, **options | {"settings": dict(args.settings or ())}),
        )


def _work(args: argparse.Namespace, reports: bool) -> None:
    from specc.api.backends import open_backend
    from specc.generate.load import LoadedDecoder
    from specc.generate.request import longest_of
    from specc.generate.transcript import Transcript
    from specc.passes.pipeline import dumping

    with open_backend(args.backend, args.provider, args.threads, not args.no_optimize, args.emulate_float16) as backend:
        with backend.job.raise_on_all():
            interface, text, requests = _prepare(args)
        with dumping(args.dump_passes if reports else None):
            decoder = LoadedDecoder(interface, backend, not args.no_optimize, longest_of(interface, text))
        streams, printer = reports and not args.json, _Printer(len(requests))
        transcript = Transcript(requests, text, streams)
        try:
            with interruption(args) as is_interrupted:
                for token in transcript.generate(decoder, is_interrupted):
                    if streams:
                        printer.add(token)
        finally:
            del decoder  # the tokenizer takes the weights' memory
            printer.finish()
            if reports and args.json and isinstance(sys.exception(), KeyboardInterrupt | None):
                print(json.dumps(transcript.generation().as_dict(), indent=2), flush=True)


class _Printer:
    """Writes one prompt's answer as it comes, while the later ones wait. A blank line stands between two."""

    def __init__(self, count: int) -> None:
        self._pending: list[list[Token]] = [[] for _ in range(count)]
        self._current, self._is_fresh = 0, True

    def add(self, token: "Token") -> None:
        self._pending[token.prompt].append(token)
        self._write_pending()

    def finish(self) -> None:
        """Writes what there is of the answers that were cut short."""
        while not self._is_fresh or any(self._pending[self._current :]):
            self._end_answer()
            self._write_pending()

    def _write_pending(self) -> None:
        while self._current < len(self._pending) and self._pending[self._current]:
            token = self._pending[self._current].pop(0)
            text = f"{'' if self._is_fresh else ','}{token.id}" if token.text is None else token.text
            sys.stdout.write("\n" * (self._is_fresh and self._current > 0))
            sys.stdout.write(_CONTROLS.sub(lambda found: printable(found[0]), text))
            self._is_fresh = False
            if token.is_last:
                self._end_answer()
        sys.stdout.flush()

    def _end_answer(self) -> None:
        print()
        self._current, self._is_fresh = self._current + 1, True


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected whole numbers such as 1,2,3, not {text!r}") from None


def _setting(text: str) -> tuple[str, Any]:
    name, _, value = text.partition("=")
    try:
        return name.strip(), json.loads(value)
    except (ValueError, RecursionError):
        raise argparse.ArgumentTypeError(f"expected a name and JSON, such as do_sample=false, not {text!r}") from None
