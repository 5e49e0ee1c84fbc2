"""For each job, the part of a file that its network reads, prepared just as the job prepares it."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from gatework.data.ragged import Ragged
from gatework.data.source import Source
from gatework.data.text import split
from gatework.data.vocabulary import Vocabulary
from gatework.jobs import Classifier, Forecaster, LanguageModel, Tagger, Transcriber, Translator
from gatework.jobs.classify.encoding import TextEncoding
from gatework.jobs.forecast.windows import Windows
from gatework.nn import ctc_beam_search
from gatework.report.excerpt import Alignment, Axis, Excerpt, Window, describe_examples

_CPU = torch.device("cpu")
_VISIBLE = 0.05  # a character that is never likelier gets no row in a CTC alignment


def _forecast(job: Forecaster, data: Source, window: Window) -> Excerpt:
    panel, recipe = job._read(data.table(wanted=job.target)), job._recipe
    offsets = np.arange(1 - recipe.window, recipe.horizon + 1)
    rows = window.rows(len(panel.series))[: max(window.steps // len(offsets), 1)]
    lengths = panel.lengths
    windows, origins = Windows(panel, recipe, lengths), []
    for row in rows:
        origin = max(lengths[row] - 1 - recipe.horizon, 0)
        if window.start is not None and row == rows[0]:
            origin, latest = window.start + recipe.window - 1, max(lengths[row] - recipe.window, 0)
            if window.start > latest:
                raise ValueError(f"the model reads {recipe.window:,} steps, so --start can be at most {latest:,}")
        origins.append(np.flatnonzero(~np.isnan(panel.series[row].target[: origin + 1]))[-1])
    shown = [(panel.series[row], origin + offsets) for row, origin in zip(rows, origins, strict=True)]
    targets = [np.append(each.target, np.nan)[steps.clip(-1, len(each.target)), None] for each, steps in shown]
    axis = Axis(
        [panel.name(series) for series, _ in shown],
        [panel.times(series, steps).astype(str).tolist() for series, steps in shown],
        series=[np.where(np.c_[offsets <= 0, offsets >= 0], target, np.nan) for target in targets],
        channels=[str(panel.layout.target), "what followed, unseen"],
    )
    note = (
        f"One forecast a series: the layer reads {recipe.window:,} steps, then runs on through {recipe.horizon:,} "
        "without seeing the target; --start moves this window. Level, slope and season are worked out beside the "
        "layer, so the model as a whole can draw on more of the past than is measured here."
    )
    batch = windows.cut(windows.timeline.starts[rows] + origins, _CPU)
    notes = [note, describe_examples(rows, len(lengths))]
    return Excerpt(job.network, lambda: job.network(batch), axis, notes)


def _classify(job: Classifier, data: Source, window: Window) -> Excerpt:
    inputs, encoding = job._read(data).inputs, job._encoding
    if isinstance(encoding, TextEncoding):
        tokens = cache(lambda row: encoding.tokens(inputs[row]))
        chosen, note = window.cut(len(inputs), lambda row: len(tokens(row)))
        texts = [tokens(row)[steps] for row, steps in chosen.items()]
        vocabulary = Vocabulary(encoding.symbols)
        encoded, along = Ragged([vocabulary.encode(text) for text in texts]), _text(texts, encoding.unit)
    else:
        chosen, note = window.cut(len(inputs), lambda row: len(inputs[row]), encoding.stride)
        series = [inputs[row][steps] for row, steps in chosen.items()]
        encoded, along = encoding.encode(series)[0], {"series": series, "channels": job._facts["roles"]["channels"]}
    batch = job._batch(encoded, np.arange(len(chosen)))
    answers = job.classes_[job.network(*batch).argmax(1).numpy()]
    titles = [f"example {row:,}, labelled {answer} by the model" for row, answer in zip(chosen, answers, strict=True)]
    return Excerpt(job.network, lambda: job.network(*batch), Axis(titles, **along), [note])


def _tag(job: Tagger, data: Source, window: Window) -> Excerpt:
    every = job._read(data).sentences
    chosen, note = window.cut(len(every), lambda row: len(every[row]))
    sentences = [every[row][steps] for row, steps in chosen.items()]
    batch = job._corpus(sentences).batch(np.arange(len(sentences)), _CPU)
    alphabet = np.array(["\ufffd", *job._facts["characters"]])
    spelt = [alphabet[row[:n]].tolist() for row, n in zip(batch.characters.numpy(), batch.word_lengths, strict=True)]
    axis, spelling = Axis(_titles(chosen), sentences, " "), {"spelling": Axis(labels=spelt, joiner="")}
    return Excerpt(job.network, lambda: job.network(batch), axis, [note], "sentence", spelling)


def _language(job: LanguageModel, data: Source, window: Window) -> Excerpt:
    tokens = split(f"\n{data.text()}", job.unit)  # a text starts as a line does
    if len(tokens) < 2:
        raise ValueError(f"{data} has no text")
    chosen, note = window.cut(1, lambda _: len(tokens))
    text = tokens[chosen[0]]
    x = torch.from_numpy(job._vocabulary.encode(text))[None]
    return Excerpt(job.network, lambda: job.network(x), Axis(**_text([text], job.unit)), [note])


def _translate(job: Translator, data: Source, window: Window) -> Excerpt:
    pairs, reading, writing = job._read(data, paired=False), job._symbols("source"), job._symbols("target")
    chosen, note = window.cut(len(pairs.sources), lambda row: len(reading.cut(pairs.sources[row])))
    sources = [reading.cut(pairs.sources[row])[steps] for row, steps in chosen.items()]
    places = [pairs.places[row] for row in chosen]
    found = dict(job._search(pairs._replace(sources=list(map(reading.join, sources)), places=places)))
    rows = np.arange(len(sources))
    x, lengths = job._batch(reading.encode(sources), rows)
    y, written = job._batch(Ragged([np.array(found[row].tokens, np.int64) for row in range(len(rows))]), rows)
    outputs = [[*writing.decode(found[row].tokens), "∎"] for row in range(len(rows))]
    weights = job.network(x, y, lengths, written)[1].numpy(force=True)
    alignments = [
        Alignment(f"{reading.join(source)} → {writing.join(output[:-1])}", output, source, own[: len(output), :n])
        for source, output, own, n in zip(sources, outputs, weights, lengths, strict=True)
        if source
    ]
    return Excerpt(
        job.network,
        lambda: job.network(x, y, lengths, written),
        Axis(_titles(chosen), **_text(sources, reading.unit)),
        [note, "Each of the decoder's steps is named after what it writes; ∎ is the end."],
        other_axes={"decoder": Axis(_titles(chosen), **_text(outputs, writing.unit))},
        alignments=alignments,
    )


def _transcribe(job: Transcriber, data: Source, window: Window) -> Excerpt:
    listing, classes = job._read(data, labelled=False), np.array(["blank", *job._facts["characters"]])
    if listing.medium not in (None, job._facts["medium"]):
        raise ValueError(f"this model reads {job._noun}s, and {data} names other files")
    picture = cache(lambda row: job._pictures([listing.files[row]]).values.astype(np.float32))
    chosen, note = window.cut(len(listing.files), lambda row: len(picture(row)), job._facts["stride"])
    pictures = [picture(row)[steps] for row, steps in chosen.items()]
    x, lengths = map(torch.from_numpy, Ragged(pictures).padded(np.arange(len(pictures))))
    logits, frames = job.network(x, lengths)
    titles, alignments = [], []
    for at, (row, found) in enumerate(zip(chosen, ctc_beam_search(logits, frames, batch_first=True), strict=True)):
        chances = logits[at, : frames[at]].softmax(1).numpy(force=True).T
        likely = 1 + np.flatnonzero(chances[1:].max(1) > _VISIBLE)
        shown = np.append(likely[chances[likely].argmax(1).argsort()], 0)
        titles.append(f"{listing.names[row]} → {''.join(classes[found[0].tokens])}")
        alignments.append(Alignment(titles[-1], classes[shown].tolist(), [], chances[shown]))
    axis = Axis(titles, series=[each[:, ::-1] if job._facts["medium"] == "image" else each for each in pictures])
    return Excerpt(job.network, lambda: job.network(x, lengths), axis, [note], alignments=alignments, grid_axis=0)


def _titles(rows: dict[int, slice]) -> list[str]:
    return [f"example {row:,}" for row in rows]


def _text(texts: Sequence[Sequence[str]], unit: str) -> dict[str, Any]:
    return {"labels": texts, "joiner": "" if unit == "character" else " "}


EXCERPTS: dict[str, Callable[[Any, Source, Window], Excerpt]] = {
    "forecast": _forecast,
    "classify": _classify,
    "tag": _tag,
    "language": _language,
    "translate": _translate,
    "transcribe": _transcribe,
}
