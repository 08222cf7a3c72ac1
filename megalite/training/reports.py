"""A released import path."""

from megalite.model.aft.reports import SampleReplies
from megalite.model.finetune.reports import ClassifierReports
from megalite.model.msa.reports import ContactReports

__all__ = ["ClassifierReports", "ContactReports", "SampleReplies"]
