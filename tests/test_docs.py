"""The manual's examples run, and its links lead somewhere."""

import copy
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile
import torch

import gatework as gw
from gatework.cli.main import build_parser
from gatework.jobs.base import Job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def givens(page):
    """What a page's examples take for granted: the reader's own models, arrays and files."""
    rng, layer, x = np.random.default_rng(0), gw.nn.LSTM(4, 8, batch_first=True), torch.randn(2, 12, 4)
    tokens, lengths = torch.randint(40, (2, 12)), [12, 7]
    if page == "classify":
        return {"series": list(rng.normal(size=(20, 12, 2))), "labels": ["a", "b"] * 10}
    if page == "forecast":
        months = pd.date_range("2015-01", periods=72, freq="MS")
        frame = pd.DataFrame({"store": "a", "month": months, "sales": 50 + rng.normal(size=72)})
        frame.to_csv("sales.csv", index=False)
        return {"frame": frame}
    if page == "inspect":
        return {"model": layer, "x": x, "lengths": lengths, "words": [list("abcdefghijkl"), list("abcdefg")]}
    if page == "language":
        Path("train.txt").write_text("ROMEO: To be or not to be. Eb\n" * 20)
    if page == "runtime":
        return {"module": layer, "x": x.numpy(), "x_t": np.zeros(4), "tokens": tokens, "lengths": lengths}
    if page == "sequences":
        pairs = {"source": tokens, "target": tokens, "source_lengths": lengths, "target_lengths": lengths}
        return pairs | {"attention": gw.nn.Attention(4, 4, 8), "query": x[:, 0], "memory": x, "lengths": lengths}
    if page == "training":
        frame = pd.read_csv(ROOT / "examples/co2.csv")[-100:]
        return {"model": gw.jobs.Forecaster("co2", 4).fit(frame), "Forecaster": gw.jobs.Forecaster}
    if page == "transcribe":
        for name in ("a.wav", "b.flac"):
            soundfile.write(name, rng.normal(size=4000) / 10, 8000)
        for name in ("train.csv", "test.csv"):
            Path(name).write_text("path,text\na.wav,one\nb.flac,two\n")
    if page == "translate":
        for name in ("train.tsv", "test.tsv"):
            Path(name).write_text("gatework\tkrowetag\nrecurrent\ttnerrucer\nnet\tten\n")
    return {}


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    if page.stem == "gpu":
        pytest.skip("tests/gpu runs the same calls in Triton's interpreter")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Job, "steps", property(lambda job: 3, lambda job, steps: None), raising=False)
    exec("\n".join(blocks(page)), {"copy": copy, "gw": gw, "np": np, "torch": torch} | givens(page.stem))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_pages_commands_parse(page):
    text = page.read_text("utf-8").replace("\\\n", " ")
    for line in re.findall(r"^(?: {4}|.*\| )?gatework ([a-z]+(?: [^#>|;&\n]*)?)", text, re.MULTILINE):
        if "[--" not in line:  # a usage line
            assert build_parser().parse_args(shlex.split(line)).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []
