"""The client of Paceline, a speculative-decoding LLM server. The gRPC stubs are in `paceline.v1`."""

from paceline._client import AsyncClient, Client
from paceline._errors import PacelineError
from paceline._options import Options, SpeculationOptions
from paceline._responses import (
    Choice,
    Model,
    PartialCall,
    Response,
    SpeculationStats,
    TextSpan,
    TokenLogprob,
    ToolCall,
    Usage,
)
from paceline._streams import AsyncStream, Stream

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "Choice",
    "Client",
    "Model",
    "Options",
    "PacelineError",
    "PartialCall",
    "Response",
    "SpeculationOptions",
    "SpeculationStats",
    "Stream",
    "TextSpan",
    "TokenLogprob",
    "ToolCall",
    "Usage",
]
