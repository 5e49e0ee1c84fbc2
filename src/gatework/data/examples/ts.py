"""The .ts files of the UEA and UCR archives: a series a line, its channels and its label between colons."""

import re

import numpy as np

from gatework.data.columns import Floats, count, listing, quote
from gatework.data.examples.model import Examples, Label, Roles, spelling
from gatework.data.source import Source

_STAMPED = re.compile(r"\([^()]*,([^,()]*)\)")


def read_ts(path: Source, roles: Roles) -> Examples:
    lines = ((number, line.strip()) for number, line in enumerate(path.text().split("\n"), 1))
    lines = ((number, line) for number, line in lines if line and line[0] not in "#%")
    header: dict[str, list[str]] = {}
    for _, line in lines:
        name, *values = line.split()
        if name.lower() == "@data":
            break
        header[name.lower()] = values
    else:
        raise ValueError(f"Cannot read {path}: a .ts file has a line @data before its series, and this has none.")

    def declares(name: str) -> bool:
        return [value.lower() for value in header.get(name, [])[:1]] == ["true"]

    if declares("@targetlabel"):
        raise ValueError(f"{path} holds numbers to predict (@targetLabel true), not classes.")
    classes = {spelling(name).lower(): spelling(name) for name in header.get("@classlabel", [])[1:]}
    inputs: list[Floats] = []
    labels: list[Label] = []
    for number, line in lines:
        fields = (_STAMPED.sub(r"\1", line) if declares("@timestamps") else line).split(":")
        try:
            if declares("@classlabel"):
                labels.append(label := spelling(fields.pop()))
                if not fields or (classes and label.lower() not in classes):
                    known = listing(list(classes.values()))
                    raise ValueError(f"it ends in {quote(label)}, not a colon and one of @classLabel's {known}")
            inputs.append(_series(fields))
            if len(fields) != inputs[0].shape[1]:
                raise ValueError(f"it has {count(len(fields), 'channel')}, and the first has {inputs[0].shape[1]}")
        except ValueError as error:
            raise ValueError(f"Cannot read line {number} of {path}: {error}.") from None
    return Examples(inputs, labels or None, roles)


def _series(fields: list[str]) -> Floats:
    channels = [np.array(field.replace("?", "nan").split(","), np.float64) for field in fields]
    if len({len(channel) for channel in channels}) > 1:
        raise ValueError("its channels differ in length. Write ? for each value that is missing")
    return np.stack(channels, axis=1)
