"""Write CMUdict without stress as train.tsv and test.tsv, with a random tenth of the words in the second.

python benchmarks/pronunciations.py cmudict.dict FOLDER
"""

import argparse
import random
import re
from pathlib import Path


def read_dictionary(path):
    """Each word's pronunciations. `word(2)` is another of `word`, and a remark follows a #."""
    words = {}
    for line in path.read_text(encoding="utf-8").splitlines():
        word, phonemes = line.partition(" #")[0].split(" ", 1)
        words.setdefault(re.sub(r"\(\d+\)$", "", word), {})[re.sub(r"\d", "", phonemes)] = None
    return words


def split(words):
    held_out = set(random.Random(0).sample(list(words), len(words) // 10))
    pairs = [(word, phonemes) for word in words for phonemes in words[word]]
    return [pair for pair in pairs if pair[0] not in held_out], [pair for pair in pairs if pair[0] in held_out]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("dictionary", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    for name, pairs in zip(("train.tsv", "test.tsv"), split(read_dictionary(arguments.dictionary)), strict=True):
        (arguments.folder / name).write_text("".join(f"{word}\t{said}\n" for word, said in pairs), encoding="utf-8")


if __name__ == "__main__":
    main()
