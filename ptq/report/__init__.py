"""One HTML page that shows where a quantized model's accuracy went."""

from ptq.report.page import write_report
