"""Verifying a decoder as `generate` runs it: through the scheduler and the runner, with the tokens given."""

import sys
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from specc.errors import SpeccError
from specc.generate.candidates import FetchLogits
from specc.generate.interface import Interface
from specc.generate.load import LoadedDecoder
from specc.generate.rows import given_rows
from specc.generate.runners import runner_for
from specc.generate.scheduler import Scheduler
from specc.generate.slots import TextInputs, TokenSequence
from specc.generate.text import Text
from specc.runtime.inputs import Inputs, read_inputs
from specc.source.constant import Array
from specc.verification.equal import Gap, gap, scale_of
from specc.verification.texts import Texts


def is_for_encoder(interface: Interface, inputs: Inputs) -> bool:
    """Tells whether the user's inputs are an encoder's alone, with no tokens for the decoder."""
    return bool(interface.encoder) and interface.decoder.tokens not in read_inputs(interface.manifest, inputs)


def given_texts(interface: Interface, text: Text, inputs: Inputs, batch: int) -> tuple[Array | None, list[TextInputs]]:
    """Returns the user's rows of tokens, if there are any, and of the encoder's inputs, repeated to fill the batch."""
    name, longest, given = interface.decoder.tokens, interface.decoder.longest, read_inputs(interface.manifest, inputs)
    rows: Sequence[TextInputs] = [{}]
    if interface.encoder:
        rows = given_rows(interface, text, {key: it for key, it in given.items() if key != name})
        if name not in given:
            return None, [rows[row % len(rows)] for row in range(batch)]
    tokens = np.asarray(given.get(name, ()))
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size or tokens.shape[1] > longest:
        raise SpeccError(f'the inputs must have "{name}", as whole numbers of [rows, 1 to {longest} tokens]')
    if not 0 <= tokens.min() <= tokens.max() < interface.vocabulary:
        raise SpeccError(f'"{name}" has a token beyond the {interface.vocabulary} of the model')
    return tokens[np.arange(batch) % len(tokens)], [rows[row % len(rows)] for row in range(batch)]


def step_gaps(
    decoder: LoadedDecoder, texts: Texts, wanted: Mapping[int, Array], tolerance: float
) -> dict[int, tuple[Gap, int]]:
    """Reads the texts up to each length in `wanted`. Returns the gap of each length's worst rank."""
    job, text, runner = decoder.backend.job, texts.tokens, runner_for(decoder, len(texts.tokens))
    scheduler, gaps = Scheduler(runner.limits, runner.slots), dict[int, tuple[Gap, int]]()
    rows = [TokenSequence([], text.shape[1], inputs=inputs) for inputs in texts.inputs[: runner.slots]]
    for row in rows:
        scheduler.add(row)
    for end, logits in wanted.items():
        for row, tokens in zip(rows, text, strict=False):
            row.tokens = tokens[:end].tolist()
        found = [(0.0, "", 0)]
        for bank in range(runner.limits.banks):
            while step := scheduler.schedule(bank):
                due = {index: logits[rows.index(row)] for index, row in step.due.items()}
                for rank, fetch in zip(decoder.programs[0].ranks, runner.run(step, of_replicas=True), strict=True):
                    found += [(*each, rank) for each in _gaps(fetch, due, tolerance)] if fetch and due else []
        error, cause, rank = max(job.gather(max(found)))
        gaps[end] = Gap(error, cause), rank
    return gaps


def _gaps(fetch: FetchLogits, due: Mapping[int, Array], tolerance: float) -> Iterator[Gap]:
    every, best = fetch(sys.maxsize), fetch(1)
    for line, row in enumerate(every.rows.tolist() if every.scores.size else ()):
        if row in due:
            ids, scores, want = every.ids[line], every.scores[line], due[row].astype(np.float32)
            yield gap(scores, want[ids], tolerance, scale_of(want))
            claimed, named = np.sort(best.scores[line]), np.sort(scores[np.isin(ids, best.ids[line])])
            if not all(np.array_equal(it, np.sort(scores)[-len(claimed) :], equal_nan=True) for it in (claimed, named)):
                yield Gap(np.inf, "its candidates are not its best logits")
