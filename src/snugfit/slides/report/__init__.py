"""`report.html`: a study's figures, charts, errors and methods in one file that works offline."""

from snugfit.slides.report.page import render, write_report
from snugfit.slides.report.records import Member, Picture, Report, Result, Series

__all__ = ["Member", "Picture", "Report", "Result", "Series", "render", "write_report"]
