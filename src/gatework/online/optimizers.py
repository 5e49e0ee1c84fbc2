"""The updates, as nodes. They are torch's `SGD`, with or without momentum, and its `Adam`."""

from gatework.graph.node import Node, apply

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8

# What each optimiser keeps for every weight.
SLOTS = {"sgd": ("weight",), "momentum": ("weight", "velocity"), "adam": ("weight", "mean", "square")}

# Single numbers, with their first values. They live in memory, so changing one compiles nothing.
NUMBERS = {"learning_rate": 0.0, "momentum": 0.0, "decay": 1.0, "decayed": 1.0, "mass_1": 0.0, "mass_2": 0.0}


def leaf(name: str, width: int = 1) -> Node:
    return Node("input", width, (), f"optimizer {name}")


def counters(optimizer: str) -> dict[str, Node]:
    """The numbers' values after an update. Adam's mass is 1 - β^t, by which it corrects its averages."""
    result = {"decayed": leaf("decayed") * leaf("decay")}
    if optimizer == "adam":
        for name, beta in (("mass_1", BETA_1), ("mass_2", BETA_2)):
            result[name] = leaf(name) * beta + (1 - beta)
    return result


def updates(optimizer: str, gradient: Node) -> dict[str, Node]:
    """The slots' values after an update."""
    old = {name: leaf(name, gradient.width) for name in SLOTS[optimizer]}
    rate = -(leaf("learning_rate") * leaf("decayed"))
    if optimizer == "sgd":
        return {"weight": old["weight"] + gradient * rate}
    if optimizer == "momentum":
        velocity = gradient + old["velocity"] * leaf("momentum")
        return {"weight": old["weight"] + velocity * rate, "velocity": velocity}
    after = counters(optimizer)
    root = apply("sqrt", after["mass_2"])
    mean = old["mean"] * BETA_1 + gradient * (1 - BETA_1)
    square = old["square"] * BETA_2 + gradient * gradient * (1 - BETA_2)
    direction = mean / (apply("sqrt", square) + root * EPSILON)
    return {"weight": old["weight"] + direction * (rate * root / after["mass_1"]), "mean": mean, "square": square}
