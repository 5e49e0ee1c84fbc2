import numpy as np
import pytest

import gatework as gw
from gatework.jobs import Tagger
from gatework.jobs.tag.spans import span_f1

SMALL = {"hidden_size": 16, "steps": 80, "verbose": False}


def corpus(count, seed):
    """Stems never recur, so their tags follow from their spelling. That of "to" follows from the next word."""
    rng, sentences, tags = np.random.default_rng(seed), [], []
    for _ in range(count):
        sentences.append([])
        tags.append([])
        for is_name in rng.random(rng.integers(1, 4)) < 0.5:
            stem = "".join(rng.choice(list("bakelotmur"), 4))
            sentences[-1] += ["to", stem.title() if is_name else f"{stem}ing"]
            tags[-1] += ["B-PLACE", "I-PLACE"] if is_name else ["O", "O"]
    return sentences, tags


@pytest.fixture(scope="module")
def model():
    return Tagger(**SMALL).fit(*corpus(400, 0))


def test_new_words_are_tagged_by_spelling_and_by_what_follows(model):
    sentences, tags = corpus(50, 1)
    assert model.predict(sentences) == tags


def test_scores_match_a_worked_example(model):
    sentences = [["to", "Bolt", "to", "lurking"], ["to", "Mako"]]
    assert model.predict(sentences) == [["B-PLACE", "I-PLACE", "O", "O"], ["B-PLACE", "I-PLACE"]]
    scores = model.evaluate(sentences, [["B-PLACE", "I-PLACE", "O", None], ["B-PLACE", "O"]])
    expected = {"accuracy": 4 / 5, "baseline_accuracy": 2 / 5, "unknown_accuracy": 1 / 2, "span_f1": 1 / 2, "tokens": 5}
    assert scores == pytest.approx(expected)


@pytest.mark.parametrize(
    ("truth", "predicted", "expected"),
    [
        ("B-A I-A O B-B", "I-A I-A O S-B", 1),
        ("B-A I-A B-A", "B-A I-A I-A", 0),
        ("B-A E-A I-A", "B-A L-A U-A", 1),
        ("B-A I-B O", "B-A O O", 2 / 3),
    ],
)
def test_a_span_needs_both_ends_and_its_kind(truth, predicted, expected):
    assert span_f1([truth.split()], [predicted.split()]) == pytest.approx(expected)


def test_odd_sentences_get_a_tag_for_each_token(model):
    sentences = [[], ["ж" * 10_000, ""], "to Rome, then", ["to"] * 10_003]
    assert list(map(len, model.predict(sentences))) == [0, 2, 4, 10_003]
    assert model.predict([[]]) == [[]]


def test_a_saved_tagger_gives_the_same_tags(model, tmp_path):
    model.save(tmp_path / "tagger.safetensors")
    sentences = [list("no word is known"), *corpus(9, 2)[0]]
    assert Tagger.load(tmp_path / "tagger.safetensors").predict(sentences) == model.predict(sentences)
    with pytest.raises(ValueError, match=r"Tagger\.load"):
        gw.load(tmp_path / "tagger.safetensors")


def test_a_partly_tagged_text_without_sentence_ends_is_learnt_by_any_cell():
    tokens, tags = ([item for each in part for item in each] for part in corpus(100, 0))
    tags[::5] = [None] * len(tags[::5])
    model = Tagger(**SMALL, cell=gw.cells.lstm.with_options(proj_size=12)).fit([tokens], [tags])
    assert model.evaluate(*corpus(30, 1))["accuracy"] > 0.95


def test_tags_that_cannot_be_learnt_or_scored_are_refused(model):
    with pytest.raises(ValueError, match="1 different tag"):
        Tagger(**SMALL).fit([["a", "b"]], [["X", "X"]])
    with pytest.raises(ValueError, match="none of the model's"):
        model.evaluate([["a"]], [["NOUN"]])
    with pytest.raises(ValueError, match="No token has a tag"):
        model.evaluate([["a"]], [[""]])


def test_tags_that_differ_only_in_case_get_a_note(capsys):
    Tagger(hidden_size=16, steps=1).fit([["a", "b", "c"]], [["NOUN", "VERB", "noun"]])
    assert "The tags 'NOUN', 'noun' differ only in case" in capsys.readouterr().err
