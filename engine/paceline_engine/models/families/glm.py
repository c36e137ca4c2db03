"""GLM-4.5 to 4.7."""

from paceline_engine.models.family import Family

GLM_4_MOE = Family(["glm4_moe"])
