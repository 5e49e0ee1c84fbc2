"""Write lines of three to six handwritten MNIST digits as images, with listings to train and to score on.

python benchmarks/digit_lines.py mnist_5k.csv.gz FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image


def write_lines(folder, name, digits, count, rng):
    """`digits` holds 784 pixels and a label a row. Each loses some of its margins, so that the spacing is uneven."""
    rows = ["path,text"]
    for number in range(count):
        chosen = digits[rng.integers(len(digits), size=rng.integers(3, 7))]
        parts = [digit[:784].reshape(28, 28)[:, rng.integers(5) : 28 - rng.integers(5)] for digit in chosen]
        Image.fromarray(255 - np.hstack(parts)).save(folder / f"{name}{number}.png")
        rows.append(f"{name}{number}.png,{''.join(map(str, chosen[:, 784]))}")
    (folder / f"{name}.csv").write_text("\n".join(rows) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("digits", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    digits = rng.permutation(np.loadtxt(arguments.digits, np.uint8, delimiter=","))
    held_out = len(digits) // 5
    write_lines(arguments.folder, "train", digits[held_out:], 2000, rng)
    write_lines(arguments.folder, "test", digits[:held_out], 500, rng)


if __name__ == "__main__":
    main()
