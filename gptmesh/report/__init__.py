"""What a run has logged, as a web page or a terminal plot. Needs no TensorFlow."""

from gptmesh.report.history import History, Sample, read_history
from gptmesh.report.page import write_report
from gptmesh.report.terminal import loss_plot, summarize

__all__ = ["History", "Sample", "loss_plot", "read_history", "summarize", "write_report"]
