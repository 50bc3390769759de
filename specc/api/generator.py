"""`specc.Generator`, which generates text from a decoder."""

import threading
from collections.abc import Iterator, Sequence
from typing import Self, Unpack

from specc.api.backends import open_backend, open_programs
from specc.errors import SpeccError, warning_once
from specc.files import PathLike
from specc.generate.load import LoadedDecoder
from specc.generate.request import GenerateOptions, Prompt, Request, longest_of, make_requests, open_decoder
from specc.generate.transcript import Generation, Token, Transcript

Prompts = Prompt | Sequence[Prompt] | None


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
                self._interface, self._text = open_decoder(open_programs(bundle), tokenizer)
                longest = longest_of(self._interface, self._text)
            self._decoder: LoadedDecoder | None = LoadedDecoder(self._interface, self._backend, optimize, longest)
        except BaseException:
            self._backend.close()
            raise

    def generate(self, prompts: Prompts = None, **options: Unpack[GenerateOptions]) -> Generation:
        """Takes one prompt or a list of them. A prompt is text, token ids, or a chat's messages.

        The options are the flags of `specc generate`. In place of prompts, `audio` is a recording or a list of them,
        each a file or a pair of samples and their rate. Or `inputs` has a row for each text, of an encoder's inputs
        or of a decoder's `inputs_embeds`.
        """
        with self._lock:
            decoder, requests = self._requests(prompts, options)
            transcript = Transcript(requests, self._text, streams=False)
            for _ in transcript.generate(decoder):
                pass
        return transcript.generation()

    def stream(self, prompts: Prompts = None, **options: Unpack[GenerateOptions]) -> Iterator[Token]:
        """As `generate`, but gives each token when it is chosen."""
        with self._lock:
            decoder, requests = self._requests(prompts, options)
        return self._locked(Transcript(requests, self._text, streams=True).generate(decoder))

    def close(self) -> None:
        """Releases the ranks' weights and devices."""
        with self._lock:
            self._decoder = None
            self._text.close()
            self._backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _requests(self, prompts: Prompts, options: GenerateOptions) -> tuple[LoadedDecoder, list[Request]]:
        with self._backend.job.raise_on_all():
            return self._open_decoder(), make_requests(self._interface, self._text, prompts, **options)

    def _locked(self, tokens: Iterator[Token]) -> Iterator[Token]:
        while True:
            with self._lock:
                self._open_decoder()
                if (token := next(tokens, None)) is None:
                    return
            yield token

    def _open_decoder(self) -> LoadedDecoder:
        if self._decoder is None:
            raise SpeccError("the generator is closed")
        return self._decoder
