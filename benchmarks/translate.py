"""Learn to pronounce English words from CMUdict, without stress, and score a random tenth of the words.

python benchmarks/translate.py cmudict.dict [--max-seconds 240] [--write FOLDER]
"""

import argparse
import random
import re
import time
from pathlib import Path

from gatework.jobs import Translator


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
    parser.add_argument("--max-seconds", type=float)
    parser.add_argument("--write", type=Path, metavar="FOLDER", help="only write train.tsv and test.tsv there")
    arguments = parser.parse_args()
    training, test = split(read_dictionary(arguments.dictionary))
    if arguments.write:
        for name, pairs in (("train.tsv", training), ("test.tsv", test)):
            (arguments.write / name).write_text("".join(f"{a}\t{b}\n" for a, b in pairs), encoding="utf-8")
        return
    started = time.perf_counter()
    model = Translator(max_seconds=arguments.max_seconds).fit(training)
    trained = time.perf_counter()
    scores = model.evaluate(test)
    print(f"trained in {trained - started:.0f} s, scored in {time.perf_counter() - trained:.0f} s")
    for name, value in scores.items():
        print(f"{name:<24} {value:.5g}")


if __name__ == "__main__":
    main()
