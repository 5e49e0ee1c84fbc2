"""Classify handwritten digits with one MDLSTM layer, which reads blocks of 2×2 pixels from all four corners."""

import torch
from _shared import accuracy, options, read_digits, shifted, train

import gatework as gw

arguments = options(__doc__, steps=2500)
(images, labels), held_out = read_digits(arguments.data)
model = torch.nn.Sequential(
    torch.nn.PixelUnshuffle(2),
    gw.nn.MDLSTM(4, 32),
    torch.nn.AdaptiveAvgPool2d(1),
    torch.nn.Flatten(),
    torch.nn.Linear(4 * 32, 10),
)


def loss():
    rows = torch.randint(len(images), (32,))
    return torch.nn.functional.cross_entropy(model(shifted(images[rows])), labels[rows])


train(model, loss, arguments.steps, learning_rate=1e-2)
print(f"held-out accuracy: {accuracy(model, *held_out):.1%}")
