"""Verifying a decoder as `generate` runs it: through the scheduler and the runner, with the tokens given."""

import sys
from collections.abc import Iterator, Mapping

import numpy as np

from specc.errors import SpeccError
from specc.generate.candidates import FetchLogits
from specc.generate.interface import Interface
from specc.generate.load import LoadedDecoder
from specc.generate.runner import runner_for
from specc.generate.scheduler import Scheduler, TokenSequence
from specc.runtime.inputs import Inputs, read_inputs
from specc.source.constant import Array
from specc.verification.equal import Gap, gap, scale_of


def given_tokens(interface: Interface, inputs: Inputs, batch: int) -> Array:
    """Returns the user's rows of tokens, repeated to fill the batch."""
    name, longest = interface.decoder.tokens, interface.decoder.longest
    tokens = np.asarray(read_inputs(interface.manifest, inputs).get(name, ()))
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size or tokens.shape[1] > longest:
        raise SpeccError(f'the inputs must have "{name}", as whole numbers of [rows, 1 to {longest} tokens]')
    if not 0 <= tokens.min() <= tokens.max() < interface.vocabulary:
        raise SpeccError(f'"{name}" has a token beyond the {interface.vocabulary} of the model')
    return tokens[np.arange(batch) % len(tokens)]


def step_gaps(
    decoder: LoadedDecoder, text: Array, wanted: Mapping[int, Array], tolerance: float
) -> dict[int, tuple[Gap, int]]:
    """Reads the rows of `text` up to each length in `wanted`. Returns the gap of each length's worst rank."""
    job, runner = decoder.backend.job, runner_for(decoder, len(text))
    scheduler, gaps = Scheduler(runner.limits, runner.slots), dict[int, tuple[Gap, int]]()
    rows = [TokenSequence([], text.shape[1]) for _ in text[: runner.slots]]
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
