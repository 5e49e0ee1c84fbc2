"""One HTML file that holds its own style, scripts, data and copy of plotly.js, and may load nothing else."""

import base64
import gzip
import html
import json
import math
from functools import cache
from importlib.resources import files
from string import Template
from typing import Any

import numpy as np

from gatework._version import __version__


class Markup(str):
    """HTML of our own. Any other value is escaped on its way into a page."""


def fill(template: str, **values: object) -> Markup:
    safe = {name: value if isinstance(value, Markup) else html.escape(str(value)) for name, value in values.items()}
    return Markup(Template(template).substitute(safe))


def asset(name: str) -> Markup:
    return Markup((files("gatework.report") / "assets" / name).read_text("utf-8"))


def packed(data: bytes) -> Markup:
    return Markup(base64.b64encode(gzip.compress(data, 6, mtime=0)).decode())


def render(name: str, title: str, data: Any, arrays: bytes = b"", **values: object) -> str:
    """The page assets/NAME.html, filled with `values`. Its script's `main` is given `data` and `arrays`."""
    page = fill(
        asset("page.html"),
        title=title,
        version=__version__,
        style=asset("page.css"),
        body=fill(asset(f"{name}.html"), **values),
        script=Markup(asset("page.js") + asset(f"{name}.js")),
        library=_plotly(),
        data=packed(json.dumps(_plain(data), allow_nan=False, separators=(",", ":")).encode()),
        arrays=packed(arrays),
    )
    return page.encode(errors="replace").decode()  # a file's name, and so a title, need not be valid Unicode


@cache
def _plotly() -> Markup:
    from plotly.offline import get_plotlyjs

    return packed(get_plotlyjs().encode())


def _plain(value: Any) -> Any:
    """As JSON values, to 6 digits. What is not finite becomes null, which a chart draws as a gap."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value
