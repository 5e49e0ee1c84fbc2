"""Named entities and chunks, which tags such as B-PER and I-PER mark."""

import re
from collections.abc import Iterable, Sequence

_MARK = re.compile(r"O|[BIESLU](?:-.+)?")


def marks_spans(tags: Sequence[str]) -> bool:
    return "O" in tags and all(map(_MARK.fullmatch, tags))


def span_f1(truth: Sequence[Sequence[str]], predicted: Sequence[Sequence[str]]) -> float:
    """A span is right only with both its ends and its kind. Where a token has no tag, it is outside in both."""
    predicted = [
        [guess if tag else "O" for tag, guess in zip(*pair, strict=True)] for pair in zip(truth, predicted, strict=True)
    ]
    real, found = _spans(truth), _spans(predicted)
    return 2 * len(real & found) / (len(real) + len(found)) if real or found else 1.0


def _spans(sentences: Iterable[Sequence[str]]) -> set[tuple[int, int, int, str]]:
    """Each one's sentence, start, end and kind. I after O opens a span, as in the CoNLL shared tasks."""
    spans = set()
    for number, tags in enumerate(sentences):
        start, before, open_kind = 0, "O", ""
        for position, tag in enumerate([*tags, "O"]):
            mark, kind = tag[:1] or "O", tag[2:]
            if not (before in "BI" and mark in "IEL" and kind == open_kind):
                if before != "O":
                    spans.add((number, start, position, open_kind))
                start = position
            before, open_kind = mark, kind
    return spans
