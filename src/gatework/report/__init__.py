"""What a network remembers: its gates, its memory and the flow of its gradients, measured on a real input."""

from gatework.report.analysis import Analysis, analyse
from gatework.report.figures import plot_gradients, plot_memory, plot_values
from gatework.report.findings import Finding
from gatework.report.measures import Layer
from gatework.report.report_page import write_report

__all__ = [
    "Analysis",
    "Finding",
    "Layer",
    "analyse",
    "plot_gradients",
    "plot_memory",
    "plot_values",
    "write_report",
]
