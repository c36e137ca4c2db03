"""DeepSeek V3 and R1."""

from paceline_engine.models.family import NEXT_N, Family
from paceline_engine.models.latent import LatentAttention

DEEPSEEK_V3 = Family(["deepseek_v3"], mixers={"DeepseekV3Attention": LatentAttention}, mtp=NEXT_N)
