import pytest

from gatework.data.listings import read_listing


@pytest.fixture
def read(tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.wav", "b c.WAV", "d.wav", "e.png"):
        (tmp_path / "clips" / name).touch()

    def read(text, labelled=True):
        (tmp_path / "list.csv").write_bytes(text.encode())
        return read_listing(tmp_path / "list.csv", labelled=labelled)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "path,text\nclips/a.wav,007\nclips/b c.WAV,\nclips/d.wav,no one\n",
        "clips/a.wav,007\nclips/b c.WAV,\nclips/d.wav,no one\n",
        "clip,said\r\nclips\\a.wav,007\r\nclips\\b c.WAV,\r\nclips\\d.wav, no  one\r\n,\r\nRecorded in May\r\n",
        "Day one\n\nid;Transcript;File\n1;007;clips/a.wav\n2;;clips/b c.WAV\n3;no one;clips/d.wav\n",
    ],
    ids=["plain", "no header", "windows", "reordered"],
)
def test_listings_as_people_save_them_name_the_same_files(read, tmp_path, text):
    listing = read(text)
    assert listing.files == [tmp_path / "clips" / name for name in ("a.wav", "b c.WAV", "d.wav")]
    assert (listing.texts, listing.medium) == (["007", "", "no one"], "audio")


def test_paths_alone_or_one_file_are_enough_to_predict(read, tmp_path):
    assert read("path\nclips/e.png\n", labelled=False).names == ["clips/e.png"]
    assert read_listing(tmp_path / "clips/e.png", labelled=False).medium == "image"
    with pytest.raises(ValueError, match="no text to go with it"):
        read_listing(tmp_path / "clips/e.png", labelled=True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,text\nclips/a.wav,a\nb.wav,b\nc.wav,c\n", r"no file 'b.wav' \(row 3\), nor 1 more.*relative to"),
        ("path,text\nclips/a.wav,a\nclips/e.png,b\n", "audio or images, not both"),
        ("path\nclips/a.wav\n", "None of the files has a text"),
        ("date,sales\n2020,3\n", "names no audio files or images"),
        ("clips/a.wav,a,1\nclips/d.wav,b,2\n", "Name them path and text"),
    ],
)
def test_a_bad_listing_is_refused_by_its_cause(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)
