"""Train two nets of 50 layers on handwritten digits: one of highway layers, and a plain one of as many weights."""

import torch
from _shared import accuracy, options, read_digits, train
from torch import nn

import gatework as gw


def highway():
    return nn.Sequential(nn.Linear(784, 50), nn.Tanh(), gw.nn.Highway(50, 49, gate_bias=-3), nn.Linear(50, 10))


def plain():
    """With Glorot's initial weights: torch's own would shrink the signal at each layer."""
    layers = [nn.Linear(width, 71) for width in [784, *[71] * 49]]
    for layer in layers:
        nn.init.xavier_uniform_(layer.weight)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(part for layer in layers for part in (layer, nn.Tanh())), nn.Linear(71, 10))


def trial(build, learning_rate):
    model = nn.Sequential(nn.Flatten(), build())

    def loss():
        rows = torch.randint(len(images), (64,))
        return nn.functional.cross_entropy(model(images[rows]), labels[rows])

    train(model, loss, arguments.steps, learning_rate)
    return f"{accuracy(model, images, labels):.1%} in training, {accuracy(model, *held_out):.1%} held out"


arguments = options(__doc__, steps=500)
(images, labels), held_out = read_digits(arguments.data)
for learning_rate in (1e-2, 3e-3, 3e-4):
    for build in (highway, plain):
        print(f"{build.__name__}, learning rate {learning_rate}: {trial(build, learning_rate)}", flush=True)
