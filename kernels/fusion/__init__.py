"""`fuse`, which makes a model run the kernels without changing the class of any module."""

from .model import fuse, unfuse
from .report import FuseReport, ReportEntry

__all__ = ["FuseReport", "ReportEntry", "fuse", "unfuse"]
