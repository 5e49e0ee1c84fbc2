"""MDLSTM from four corners, beside a torch version that works one diagonal at a time: python benchmarks/mdlstm.py"""

import argparse

import torch
from peak import peak_flops
from timing import check_agreement, processor, race, table
from torch.nn.functional import pad

import gatework as gw


class Diagonals(torch.nn.Module):
    """The same layer in torch: one batched product a diagonal for all corners and gates, and no work on padding.

    Units come before points, so that each gate is a contiguous block. Its output is [corners, units, points, batch].
    """

    def __init__(self, layer, height, width):
        super().__init__()
        self.stable, self.units, self.width = layer.stable, layer.hidden_size, width
        self.gates = ("i", "f", "l", "o", "g") if layer.stable else ("i", "f0", "f1", "o", "g")
        self.weight = torch.nn.Parameter(self.packed(layer, lambda gate: gate.weight.detach()))
        self.bias = torch.nn.Parameter(self.packed(layer, lambda gate: gate.bias.detach()[:, None]))
        diagonal = (torch.arange(height)[:, None] + torch.arange(width)).flatten()
        points = torch.arange(height * width).view(height, width)
        corners = [points, points.flip(0), points.flip(1), points.flip(0, 1)]
        self.order = torch.stack([corner.flatten()[diagonal.argsort(stable=True)] for corner in corners])
        self.places, self.lengths = self.order.argsort(1), diagonal.bincount().tolist()

    def packed(self, layer, part):
        return torch.stack([torch.cat([part(getattr(each, name)) for name in self.gates]) for each in layer.corners])

    def forward(self, images):
        batch, units = len(images), self.units
        xs = images.flatten(2).permute(1, 2, 0)[:, self.order].transpose(0, 1).flatten(2)
        h = c = images.new_zeros(4, units, 0)
        hs = []
        for diagonal, x in enumerate(xs.split([length * batch for length in self.lengths], 2)):
            before = batch if diagonal < self.width else 0  # the diagonal starts in the top row
            after = x.shape[2] - h.shape[2] - before
            up, left = (before, after), (before - batch, after + batch)
            if not diagonal:
                left = up
            nets = torch.baddbmm(self.bias, self.weight, torch.cat([x, pad(h, up), pad(h, left)], 1))
            gates, g = nets.split([4 * units, units], 1)
            i, first, second, o = gates.sigmoid().chunk(4, 1)
            if self.stable:
                kept = first * torch.lerp(pad(c, left), pad(c, up), second)
            else:
                kept = torch.addcmul(first * pad(c, up), second, pad(c, left))
            c = torch.addcmul(kept, i, g.tanh())
            h = o * c.tanh()
            hs.append(h)
        y = torch.cat(hs, 2).unflatten(2, (-1, batch))
        return y.gather(2, self.places[:, None, :, None].expand_as(y))


def measure(batch, size, channels, units, stable, peak):
    torch.manual_seed(0)
    ours, images = gw.nn.MDLSTM(channels, units, stable=stable), torch.rand(batch, channels, size, size)
    theirs = Diagonals(ours, size, size)

    def as_images(y):
        return y.permute(3, 0, 1, 2).reshape(batch, 4 * units, size, size)

    # Each is given the same gradient, laid out in memory as its own output is.
    given = {theirs: torch.randn(4, units, size * size, batch)}
    given[ours] = torch.empty_like(ours(images)).copy_(as_images(given[theirs]))

    def train(model):
        model.zero_grad()
        y = model(images)
        y.backward(given[model])
        return y

    check_agreement(
        "torch",
        [
            train(ours),
            theirs.packed(ours, lambda g: g.weight.grad),
            theirs.packed(ours, lambda g: g.bias.grad[:, None]),
        ],
        [as_images(train(theirs)), theirs.weight.grad, theirs.bias.grad],
    )
    for work, run in (("training", train), ("inference", torch.no_grad()(lambda model: model(images)))):
        times = race({"ours": lambda run=run: run(ours), "theirs": lambda run=run: run(theirs)}, rounds=7)
        ratio = times["theirs"].median / times["ours"].median
        # The products alone: forward, and in training the weights' and the states' gradients too.
        depth = channels + 2 * units if work == "inference" else 2 * channels + 6 * units
        floor = 2 * 4 * batch * size**2 * 5 * units * depth / peak
        cell = "stable" if stable else "Graves's"
        yield cell, work, times["ours"], times["theirs"], f"{ratio:.1f}", f"{times['theirs'].median / floor:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--size", type=int, default=28, help="the images' height and width")
    parser.add_argument("--channels", type=int, default=1)
    parser.add_argument("--units", type=int, default=32)
    options = vars(parser.parse_args())
    print(f"{processor()}, {torch.get_num_threads()} threads, torch {torch.__version__}, float32, {options}")
    peak = peak_flops(torch.get_num_threads())
    print(f"multiply-add peak: {peak / 1e9:.0f} GFLOP/s")
    rows = (row for stable in (False, True) for row in measure(**options, stable=stable, peak=peak))
    table(["cell", "work", "gatework", "torch, by diagonals", "ratio", "ratio at the peak"], rows)


if __name__ == "__main__":
    main()
