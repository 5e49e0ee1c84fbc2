"""Cells drawn at random from the whole language."""

import random

import gatework as gw
from gatework.graph.trace import Cell

UNARY = [
    gw.sigmoid,
    gw.tanh,
    gw.softplus,
    gw.truncate,
    lambda v: -v,
    lambda v: gw.relu(v + 0.013),  # the offsets keep an exact 0 away from the kink
    lambda v: gw.abs(v + 0.017),
    lambda v: gw.exp(gw.tanh(v)),
    lambda v: gw.log(v * v + 0.5),
    lambda v: gw.sqrt(v**2 + 0.3),
    lambda v: gw.clip(v, -0.41, 0.63),
    lambda v: v - gw.mean(v),
    lambda v: v + 0.5 * gw.stop_gradient(v),
]
BINARY = [
    lambda a, b: a + b,
    lambda a, b: 0.7 * a - b,
    lambda a, b: a * gw.tanh(b),
    lambda a, b: a / (1 + b * b),
    lambda a, b: gw.minimum(a, b + 0.011),
    lambda a, b: gw.maximum(a, b + 0.019),
    lambda a, b: gw.where(a > 0.23, a, b) * (b <= 0.77),
]


def random_cell(seed):
    """The cell, and its input and hidden sizes."""
    rng = random.Random(seed)
    sizes = rng.choice([1, 5, 16, 37]), rng.choice([1, 6, 16, 18, 35])
    widths = [sizes[1], *(rng.choice([sizes[1], 1, 3, 20]) for _ in range(rng.randrange(3)))]

    def equations(p, x, *states):
        rng = random.Random(seed)
        names = (f"w{index}" for index in range(1000))
        for state, width in zip(states, widths, strict=True):
            p.state(state, size=width, init=rng.choice([0.0, 0.3]))
        values = [x, *states]

        def linear(size):
            inputs = rng.sample(values, rng.randint(1, min(3, len(values))))
            return p.linear(next(names), *inputs, size=size, bias=rng.random() < 0.7)

        def of_width(size):
            fitting = [value for value in values if value.size == size]
            return rng.choice(fitting[-4:]) if fitting else linear(size)

        for _ in range(rng.randint(4, 14)):
            v = rng.choice(values[-5:])
            match rng.randrange(13):
                case 0 | 1:
                    v = linear(rng.choice([*widths, 2, 9]))
                case 2 | 3 | 4:
                    v = rng.choice(UNARY)(v)
                case 5 | 6 | 7:
                    v = rng.choice(BINARY)(v, of_width(rng.choice([v.size, v.size, 1])))
                case 8:
                    v = v * p.vector(next(names), size=rng.choice([v.size, 1]), init=0.5)
                case 9:
                    group = rng.choice([n for n in range(1, v.size + 1) if v.size % n == 0])
                    v = gw.sum(v, group=group) * (1 / group)
                    v = gw.repeat(v, group) if rng.random() < 0.5 else v
                case 10:
                    start = rng.randrange(v.size)
                    v = gw.concat(v[start : rng.randint(start + 1, v.size)], rng.choice(values))
                case 11:
                    v = v * p.mask(next(names), 0.3, rng.choice(["step", "sequence"]), size=v.size)
                case 12:
                    name = next(names)
                    v = p.linear(name, gw.tanh(p.linear(name, v, size=v.size, tied=True)), size=v.size, tied=True)
            values.append(v)

        def update(width, is_first):
            if not is_first and rng.random() < 0.4:  # a state may be just another state, a product or the input
                return rng.choice([v for v in values if v.size == width])
            return gw.tanh(p.linear(next(names), values[-1], rng.choice(values), size=width) + of_width(width))

        return [update(width, index == 0) for index, width in enumerate(widths)]

    return Cell(equations, [f"s{index}" for index in range(len(widths))], {}), *sizes
