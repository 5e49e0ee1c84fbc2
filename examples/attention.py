"""Attention beside none, as inputs grow longer.

Two models learn to copy strings of 1 to 30 random letters. Without attention, the whole string must pass through one
vector, so long strings come out wrong (Bahdanau, Cho & Bengio 2015, figure 2).
"""

import argparse
import time

import torch

import gatework as gw

LETTERS, LONGEST, BATCH = 20, 30, 32
TESTED = [2, 5, 10, 20, 30]


def build(attention: bool, feed_context: bool) -> gw.nn.Seq2Seq:
    encoder = gw.nn.LSTM(32, 32, batch_first=True, bidirectional=True)
    decoder = gw.nn.LSTM(32 + (64 if feed_context else 0), 64, batch_first=True)
    return gw.nn.Seq2Seq(encoder, decoder, LETTERS, LETTERS, attention=attention, feed_context=feed_context)


def train(model: gw.nn.Seq2Seq, steps: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        longest = int(torch.randint(1, LONGEST + 1, ()))
        strings = torch.randint(LETTERS, (BATCH, longest))
        lengths = torch.randint(longest // 2 + 1, longest + 1, (BATCH,))
        optimizer.zero_grad()
        model.loss(strings, strings, lengths, lengths).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    model.eval()


def share_copied(model: gw.nn.Seq2Seq, length: int) -> float:
    strings = torch.randint(LETTERS, (200, length), generator=torch.Generator().manual_seed(length))
    copies = [found[0].tokens for found in model.beam_search(strings)]
    return sum(copy == string for copy, string in zip(copies, strings.tolist(), strict=True)) / len(strings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train for a moment, only to see that it runs")
    parser.add_argument("--feed-context", action="store_true", help="feed the context to the decoder's next step")
    arguments = parser.parse_args()
    print("Strings copied without a mistake, by length")
    print(" " * 12, *(f"{length:5}" for length in TESTED), " training")
    for name, attention in (("attention", True), ("no attention", False)):
        torch.manual_seed(0)
        model, started = build(attention, arguments.feed_context), time.perf_counter()
        train(model, 20 if arguments.quick else 3000)
        seconds = time.perf_counter() - started
        print(f"{name:12}", *(f"{share_copied(model, length):5.0%}" for length in TESTED), f"{seconds:7.1f} s")


if __name__ == "__main__":
    main()
