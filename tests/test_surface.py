"""Users' programs are written against these names, signatures and flags. They may grow, but never break."""

import subprocess
import sys

import surface


def test_the_public_surface_is_the_listed_one():
    listed, found = set(surface.LIST.read_text("utf-8").splitlines()), set(surface.listing())
    assert not listed - found, "gone or changed. Only a new optional argument at the end leaves callers working"
    assert not found - listed, "new, and for keeps once released. If that is meant, run python tests/surface.py"


def test_the_reference_is_current():
    assert surface.REFERENCE.read_text("utf-8") == surface.reference(), "run python tests/surface.py"


def test_help_imports_nothing_heavy():
    script = "import sys; from gatework.cli.main import build_parser; build_parser().format_help(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "argparse" in modules
    assert not {"torch", "pandas", "matplotlib", "llvmlite"} & set(modules)
