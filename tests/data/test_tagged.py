import conllu
import pandas as pd
import pytest

from gatework.data.tagged import to_tagged

SENTENCES = [["I", "do", "n't", '"'], ["#", "NA", "1"]]
TAGS = [["PRON", "AUX", "PART", "PUNCT"], ["SYM", "PROPN", "NUM"]]
ROWS = [(n, token, tag) for n in range(2) for token, tag in zip(SENTENCES[n], TAGS[n], strict=True)]
FRAME = pd.DataFrame(ROWS, columns=["Sentence #", "Word", "Tag"])


def lines(pattern):
    return "\n".join(
        "".join(
            pattern.format(n=n, token=token, tag=tag) + "\n"
            for n, (token, tag) in enumerate(zip(*each, strict=True), 1)
        )
        for each in zip(SENTENCES, TAGS, strict=True)
    )


EMPTY = "\t_" * 8 + "\n"
CONLLU = "# text = I don't\n" + lines("{n}\t{token}\t_\t{tag}\tx{n}\t_\t_\t_\t_\t_")
CONLLU = CONLLU.replace("2\tdo", f"2-3\tdon't{EMPTY}2\tdo").replace('4\t"', f'3.1\tgo{EMPTY}4\t"')


@pytest.fixture
def read(tmp_path):
    def read(name, text, **options):
        (tmp_path / name).write_bytes(text.encode())
        return to_tagged(tmp_path / name, **options)

    return read


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.conllu", CONLLU),
        ("a.txt", "\ufeff" + CONLLU.replace("\n", "\r\n")),
        ("a.tsv", lines("{token}\t{tag}")),
        ("a.tsv", "Token\tTag\n" + lines("{token}\t{tag}").replace("\n\n", "\n\t\n\n")),
        ("a.tsv", lines("{n}\t{token}\t{tag}")),
        ("a.conll", "-DOCSTART- -X- O\n\n" + lines("{token}  X {tag} ")),
        ("a.csv", FRAME.to_csv(index=False)),
        ("a.csv", FRAME.to_csv()),
        ("a.csv", FRAME.to_csv(index=False).replace("\n0,I", "\n(count),,\n0,I").replace("\n1,#", "\n1,,X\n1,#")),
        ("a.tsv", lines("{n}\t{token}\t{tag}").replace("\n\n", "\n")),
        ("a.csv", FRAME.set_axis(["sent_id", "mot", "label"], axis="columns").to_csv(index=False)),
        ("a.tsv", lines("{token}\t{tag}\t")),
        ("a.tsv", lines('"{token}"\t"{tag}"').replace('"""', '""""')),
        ("a.csv", "My corpus\n\n" + FRAME.to_csv(index=False, sep=";")),
        ("a.csv", FRAME.assign(**{"Sentence #": ["s1", "", "", "", "s2", "", ""]}).to_csv(index=False)),
        ("a.csv", "token,tag\n" + lines("{token},{tag}").replace('"', '""""')),
    ],
)
def test_every_layout_gives_the_same_sentences(read, name, text):
    tagged = read(name, text)
    assert (tagged.sentences, tagged.tags) == (SENTENCES, TAGS)


@pytest.mark.parametrize(
    ("data", "tags"),
    [
        (FRAME.set_axis([9, 7, 5, 3, 1, 30, 40]), None),
        (pd.DataFrame({"tokens": SENTENCES, "tags": TAGS}), None),
        (SENTENCES, TAGS),
        (list(map(" ".join, SENTENCES)), list(map(" ".join, TAGS))),
    ],
)
def test_frames_and_lists_give_the_same_sentences(data, tags):
    tagged = to_tagged(data, tags)
    assert (tagged.sentences, tagged.tags) == (SENTENCES, TAGS)


@pytest.mark.parametrize("column", ["XPOS", 5])
def test_another_field_of_conllu_can_be_the_tag(read, column):
    assert read("a.conllu", CONLLU, column=column).tags[1] == ["x1", "x2", "x3"]


def test_writing_tags_into_conllu_changes_nothing_else(read):
    written = read("a.conllu", CONLLU).with_tags([list("abcd"), list("efg")])
    expected = CONLLU
    for old, new in zip(TAGS[0] + TAGS[1], "abcdefg", strict=True):
        expected = expected.replace(f"\t{old}\t", f"\t{new}\t")
    assert written == expected


@pytest.mark.parametrize("text", [lines("{token}"), lines("{token} {tag}"), "I do n't\"\n# NA 1\n"])
def test_text_to_tag_may_be_tokens_or_sentences(read, text):
    assert read("a.txt", text, known=TAGS[0] + TAGS[1]).sentences == SENTENCES


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.conllu", CONLLU.replace("\tx2", ""), "line 4 .* 9 fields"),
        ("a.conllu", CONLLU.replace("1\tI", "one\tI"), "line 2 "),
        ("a.conllu", "# only = a comment\n", "no tokens"),
        ("a.tsv", lines("{token}\t{tag}").replace("do\tAUX", "do"), "line 2 .* 1 column, and most have 2"),
        ("a.txt", lines("{token}"), "no column of tags"),
        ("a.csv", pd.DataFrame({"tokens": SENTENCES, "tags": TAGS}).to_csv(), "Give each token a row"),
    ],
)
def test_a_broken_file_is_refused_with_its_cause(read, name, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(name, text)


@pytest.mark.parametrize(
    ("sentences", "tags", "cause"),
    [
        (SENTENCES, None, "no tags"),
        (SENTENCES, TAGS[:1], "2 sentences and 1 list"),
        (SENTENCES, TAGS[::-1], "Sentence 1 has 4 tokens and 3 tags"),
        ([[1]], [["a"]], "must be text"),
        ([1], [1], "list of tokens"),
    ],
)
def test_bad_lists_are_refused(sentences, tags, cause):
    with pytest.raises(ValueError, match=cause):
        to_tagged(sentences, tags)


def test_a_treebank_reads_as_the_conllu_package_reads_it(real_data):
    path = real_data / "text/en_ewt-ud-test.conllu"
    words = [each.filter(id=lambda number: isinstance(number, int)) for each in conllu.parse(path.read_text("utf-8"))]
    tagged = to_tagged(path)
    assert tagged.sentences == [[word["form"] for word in each] for each in words]
    assert tagged.tags == [[word["upos"] for word in each] for each in words]


def test_tags_before_their_tokens_need_the_flag(read):
    text = "".join(f"{'NV'[number % 2]}\tword{number}\n" for number in range(9))
    with pytest.raises(ValueError, match="--column"):
        read("a.tsv", text)
    for known in (None, ["N", "V"]):
        assert read("a.tsv", text, column=1, known=known).sentences == [[f"word{number}" for number in range(9)]]


def test_punctuation_that_is_also_a_tag_does_not_make_columns_of_sentences(read):
    assert read("a.txt", "We ran .\nDogs bark .\n", known=["NN", "."]).sentences[1] == ["Dogs", "bark", "."]


def test_one_token_with_a_space_does_not_make_sentences_of_the_others(read):
    tokens = ["We", "love", "New York", "a", "lot"]
    assert read("a.txt", "\n".join(tokens), known=["NN"]).sentences == [tokens]


def test_parquet_ends_sentences_at_empty_rows_and_not_at_gaps_in_its_index(tmp_path):
    pd.DataFrame({"token": ["a", "b", None, "c"], "tag": ["X", "Y", None, "X"]}, [0, 5, 6, 7]).to_parquet(
        tmp_path / "a.parquet"
    )
    assert to_tagged(tmp_path / "a.parquet").sentences == [["a", "b"], ["c"]]


def test_an_empty_row_of_a_lone_column_ends_a_sentence(read):
    assert read("a.csv", "token\na\nb\n\nc\n", known=["X"]).sentences == [["a", "b"], ["c"]]


def test_numbers_as_tags_keep_their_spelling_beside_a_gap():
    assert to_tagged(pd.DataFrame({"token": list("abc"), "tag": [0, None, 1]})).tags == [["0", "", "1"]]
