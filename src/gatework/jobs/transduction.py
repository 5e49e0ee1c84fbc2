"""The error rates of the jobs that write sequences."""

from collections.abc import Sequence

from rapidfuzz.distance import Levenshtein


def error_rates(outputs: Sequence[Sequence[str]], answers: Sequence[Sequence[Sequence[str]]]) -> tuple[float, float]:
    """The share of outputs that equal none of their answers, and the edits to each one's nearest over its length."""
    nearest = [
        min((Levenshtein.distance(output, answer), -len(answer)) for answer in allowed)
        for output, allowed in zip(outputs, answers, strict=True)
    ]
    wrong, edits = sum(distance > 0 for distance, _ in nearest), sum(distance for distance, _ in nearest)
    return wrong / len(nearest), edits / max(1, -sum(length for _, length in nearest))
