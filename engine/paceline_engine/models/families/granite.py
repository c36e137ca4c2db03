"""Granite with experts."""

from paceline_engine.models.family import Family

GRANITE_MOE = Family(["granitemoe"], stored_names=[(r"\.router$", ".router.layer")])
