"""gpt-oss. Its sinks, biases and clamped activation are all found by the block builders."""

from paceline_engine.models.families.llama import llama_decoder
from paceline_engine.models.family import Family

GPT_OSS = Family(["gpt_oss"], decoder=llama_decoder)
