"""What snugfit did, for people to read."""

from snugfit.reports.report import Report

__all__ = ["Report"]
