"""What a run has logged, as a web page or a terminal plot. Needs no TensorFlow."""

from gptmesh.report.page import write_report
from gptmesh.report.terminal import summarize

__all__ = ["summarize", "write_report"]
