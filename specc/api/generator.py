"""`specc.Generator`."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self, Unpack

from specc.api.backends import open_backend, open_programs
from specc.errors import SpeccError, warning_once
from specc.files import PathLike
from specc.generate.interface import Interface
from specc.generate.loop import Choice, Loop
from specc.generate.request import GenerateOptions, Prompt, Request, longest_of, make_requests
from specc.generate.text import Text
from specc.generate.transcript import Generation, Token, Transcript
from specc.ir.source.text_files import files_in, with_tokenizer


class Generator:
    """A decoder's bundle or Ascend package, loaded once to generate from many times.

    Args:
        bundle: Its folder.
        backend: As for `Session`. Under MPI, all processes make the same calls, and all get every token.
        provider: onnxruntime's execution provider.
        threads: For each rank. By default, the host's cores are shared out.
        optimize: Whether attention, rotary embeddings and norms are fused, and onnxruntime optimises the graphs.
        tokenizer: A `tokenizer.json`, its folder or `hf://` repository, in place of the bundle's.
        emulate_float16: Rounds and overflows a package's tensors as a chip would.
    """

    @warning_once()
    def __init__(
        self,
        bundle: PathLike,
        *,
        backend: str = "local",
        provider: str | None = None,
        threads: int | None = None,
        optimize: bool = True,
        tokenizer: PathLike | None = None,
        emulate_float16: bool = False,
    ) -> None:
        self._backend, self._lock = (
            open_backend(backend, provider, threads, optimize, emulate_float16),
            threading.Lock(),
        )
        try:
            with self._backend.job.raise_on_all():
                self._interface, self._text = open_decoder(bundle, tokenizer)
                longest = longest_of(self._interface, self._text)
            self._loop: Loop | None = Loop(self._interface, self._backend, optimize, longest)
        except BaseException:
            self._backend.close()
            raise

    def generate(self, prompts: Prompt | Sequence[Prompt], **options: Unpack[GenerateOptions]) -> Generation:
        """Takes one prompt or a list of them. A prompt is text, token ids, or a chat's messages.

        The options are the flags of `specc generate`.
        """
        with self._lock:
            loop, requests = self._requests(prompts, options)
            transcript = Transcript(requests, self._text, streams=False)
            for choice in loop.generate(requests):
                transcript.add(choice)
        return transcript.generation()

    def stream(self, prompts: Prompt | Sequence[Prompt], **options: Unpack[GenerateOptions]) -> Iterator[Token]:
        """As `generate`, but gives each token when it is chosen."""
        with self._lock:
            loop, requests = self._requests(prompts, options)
        return self._tokens(loop.generate(requests), Transcript(requests, self._text, streams=True))

    def close(self) -> None:
        """Releases the ranks' weights and devices."""
        with self._lock:
            self._loop = None
            self._text.close()
            self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _requests(self, prompts: Prompt | Sequence[Prompt], options: GenerateOptions) -> tuple[Loop, list[Request]]:
        with self._backend.job.raise_on_all():
            return self._open_loop(), make_requests(self._interface, self._text, prompts, **options)

    def _tokens(self, choices: Iterator[Choice], transcript: Transcript) -> Iterator[Token]:
        while True:
            with self._lock:
                self._open_loop()
                if (choice := next(choices, None)) is None:
                    return
            yield transcript.add(choice)

    def _open_loop(self) -> Loop:
        if self._loop is None:
            raise SpeccError("the generator is closed")
        return self._loop


def open_decoder(bundle: PathLike, tokenizer: PathLike | None = None) -> tuple[Interface, Text]:
    """Reads the decoder's interface and text files, and loads no rank."""
    return Interface(open_programs(bundle)), Text(with_tokenizer(files_in(Path(bundle)), tokenizer), str(Path(bundle)))
