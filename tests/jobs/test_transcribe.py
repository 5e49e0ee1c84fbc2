import json

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import gatework as gw
from gatework.cli.main import main
from gatework.jobs import Transcriber
from gatework.jobs.transcribe import transcriber
from gatework.jobs.transcribe.distortion import distort

SMALL = {"hidden_size": 16, "verbose": False}
PITCHES = {"a": 300, "b": 1000, "c": 2800}
GLYPHS = {"a": np.s_[4:28, 5:8], "b": np.s_[14:18, :], "c": np.s_[6:26:6, 2:10]}


def sing(path, text, rng, rate=8000):
    parts = [np.zeros(rate // 20)]
    for letter in text:
        time = np.arange(rng.uniform(0.08, 0.14) * rate) / rate
        parts += [0.5 * np.sin(2 * np.pi * PITCHES[letter] * time) * np.hanning(len(time)), np.zeros(rate // 20)]
    soundfile.write(path, np.concatenate(parts), rate)


def draw(path, text, rng):
    parts = [np.full((32, 14 + rng.integers(4)), 255, np.uint8) for _ in text]
    for part, letter in zip(parts, text, strict=True):
        part[:, :12][GLYPHS[letter]] = 0
    Image.fromarray(np.hstack(parts)).save(path)


def examples(folder, make, suffix):
    rng = np.random.default_rng(0)
    pairs = [(folder / f"{n}{suffix}", "".join(rng.choice(list("abc"), rng.integers(1, 5)))) for n in range(100)]
    for path, text in pairs:
        make(path, text, rng)
    return pairs


def probabilities(model, pairs):
    pictures = model._pictures([path for path, _ in pairs])
    logits, frames = model.network(*transcriber._batch(pictures, np.arange(len(pairs))))
    return [each[:count].softmax(1) for each, count in zip(logits, frames, strict=True)]


@pytest.fixture(scope="module")
def songs(tmp_path_factory):
    return examples(tmp_path_factory.mktemp("songs"), sing, ".wav")


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    return examples(tmp_path_factory.mktemp("lines"), draw, ".png")


@pytest.fixture(scope="module")
def listener(songs):
    return Transcriber(**SMALL, steps=150, learning_rate=0.01).fit(songs[:80])


@pytest.fixture(scope="module")
def grid(lines):
    return Transcriber(**SMALL, cell="mdlstm", steps=150, learning_rate=0.01).fit(*zip(*lines[:80], strict=True))


def test_it_writes_down_new_recordings_at_any_rate(listener, songs, tmp_path):
    assert listener.evaluate(songs[80:])["sequence_error"] <= 0.1
    sing(tmp_path / "a.flac", "cabbacab", np.random.default_rng(1), rate=44100)
    assert listener.predict(tmp_path / "a.flac") == ["cabbacab"]


def test_mdlstm_reads_new_lines(grid, lines):
    assert isinstance(grid.network.upper, gw.nn.Recurrent2D)
    assert grid.evaluate(lines[80:])["sequence_error"] <= 0.1


@pytest.mark.parametrize(("model", "data"), [("listener", "songs"), ("grid", "lines")])
def test_a_file_reads_the_same_in_a_batch_alone_and_after_loading(model, data, request, tmp_path):
    model, data = request.getfixturevalue(model), request.getfixturevalue(data)
    model.save(tmp_path / "m.safetensors")
    loaded = Transcriber.load(tmp_path / "m.safetensors")
    assert model.predict(data[:8]) == [loaded.predict(path)[0] for path, _ in data[:8]]
    alone = [probabilities(loaded, [pair])[0] for pair in data[:8]]
    torch.testing.assert_close(alone, probabilities(model, data[:8]), rtol=0, atol=1e-5)


def test_scores_count_files_characters_and_words(listener, tmp_path):
    for text in ("ab", "cab"):
        sing(tmp_path / f"{text}.wav", text, np.random.default_rng(1))
    scores = listener.evaluate([tmp_path / "ab.wav", tmp_path / "cab.wav"], ["ab", "cab z"])
    assert [scores[f"{unit}_error"] for unit in ("sequence", "token", "word")] == [1 / 2, 2 / 7, 1 / 3]


@gw.cell
def plain_grid(p, x, h_up, h_left):
    return gw.tanh(p.linear("h", x, h_up, h_left))


@gw.cell
def plain_line(p, x, h):
    p.state(h, size=5)
    return gw.tanh(p.linear("h", x, h, size=5))


@pytest.mark.parametrize(("cell", "layer"), [(plain_grid, gw.nn.Recurrent2D), (plain_line, gw.nn.Recurrent)])
def test_a_users_cell_picks_its_layer_and_loads_without_its_source(cell, layer, lines, tmp_path):
    model = Transcriber(**SMALL, cell=cell, steps=2).fit(lines[:10])
    model.save(tmp_path / "m.safetensors")
    assert isinstance(model.network.lower, layer)
    loaded = Transcriber.load(tmp_path / "m.safetensors")
    torch.testing.assert_close(probabilities(loaded, lines[:2]), probabilities(model, lines[:2]), rtol=0, atol=0)


def test_a_file_too_short_for_its_text_is_left_out_or_stretched(songs, monkeypatch, capsys):
    path = next(path for path, text in songs if len(text) == 1)  # six to eight frames
    monkeypatch.setattr(transcriber, "hold_out", lambda files, *_, **__: (np.arange(len(list(files))),) * 2)
    Transcriber(hidden_size=16, steps=8).fit([*songs, (path, "abc" * 50), (path, "abc" * 3), (path, "")])
    said = capsys.readouterr().err
    assert "Left out 1 recording too short for the text" in said
    assert "keeping step" in said
    with pytest.raises(ValueError, match="too short for the text"):
        Transcriber(**SMALL).fit([(path, "abc" * 50)])


def test_dense_writing_is_downsampled_less(lines):
    strides = [Transcriber(**SMALL, steps=1).fit([(lines[0][0], "ab" * n)])._facts["stride"] for n in (1, 11, 25)]
    assert strides == [4, 2, 1]


@pytest.mark.parametrize("medium", ["audio", "image"])
def test_distortion_leaves_room_for_the_text_and_nothing_in_the_padding(medium):
    torch.manual_seed(0)
    lengths, least = torch.randint(1, 40, (2, 64))
    pictures = torch.rand(64, 40, 32) * (torch.arange(40) < lengths[:, None])[..., None]
    changed, new_lengths = distort(pictures, lengths, least, medium)
    assert (new_lengths >= least).all()
    assert changed.isfinite().all()
    assert not changed[torch.arange(changed.shape[1]) >= new_lengths[:, None]].any()


def test_the_other_medium_and_an_untrained_model_are_refused(listener, lines):
    with pytest.raises(ValueError, match="this model reads recordings"):
        listener.predict(lines)
    with pytest.raises(ValueError, match="has not been trained"):
        Transcriber().predict(lines)


def test_the_commands_train_predict_and_evaluate(listener, songs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    listing, rows = songs[0][0].with_name("list.csv"), "".join(f"{path.name},{text}\n" for path, text in songs[:5])
    listing.write_text(f"path,text\n{rows}")
    assert main(["train", "transcribe", str(listing), "--save", "a.safetensors", "--hidden-size=16", "--steps=2"]) == 0
    assert main(["evaluate", "a.safetensors", str(listing), "--json"]) == 0
    assert {"sequence_error", "token_error", "baseline_token_error"} < set(json.loads(capsys.readouterr().out))
    listener.save("m.safetensors")
    assert main(["predict", "m.safetensors", str(listing)]) == 0
    assert capsys.readouterr().out == f"path,text\n{rows}"


def test_spoken_digits_are_soon_read_better_than_by_guessing(real_data):
    model = Transcriber(steps=250, verbose=False).fit(real_data / "speech/train.csv")
    scores = model.evaluate(real_data / "speech/test.csv")
    assert scores["baseline_word_error"] == 0.9
    assert scores["token_error"] < scores["baseline_token_error"] / 2
