"""Gemma 2 and 3. From 4B up, Gemma 3 is published inside a model with a vision tower."""

from paceline_engine.models.family import Family

GEMMA = Family(["gemma2", "gemma3_text"], wrapper_types=["gemma3"])
