"""Writes a comparison as a page, tables and figures."""

from nnunet_ext.evaluation.report.page import write_report

__all__ = ["write_report"]
