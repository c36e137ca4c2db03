"""What a service and its grammar workers exchange, and the workers' limits. docs/api.md lists those."""

import marshal
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

MEMORY_BYTES = 512 << 20  # for one grammar and the outputs of one request
COMPILE_SECONDS = 10.0  # of CPU time
MASK_SECONDS = 2.0  # of CPU time, for one token

HEADER = struct.Struct("<I")  # the length of the message that follows


class GrammarError(Exception):
    """A grammar cannot be compiled or followed. The message gives the cause."""


class CompilerBusy(GrammarError):
    """The grammar may be sound, and a retry may succeed."""


class TooCostly(GrammarError):
    """Compiling the grammar passed the limit on time or memory."""


class State(NamedTuple):
    """What a grammar allows after some tokens. The mask has no EOS tokens: the sampler adds those."""

    mask: bytes = b""  # a bit for each token that may come next
    accepting: bool = False  # the text may end here
    exhausted: bool = False  # the text is complete, and nothing can follow it
    forced: Sequence[int] = ()  # the first of the tokens that must come next
    error: str = ""  # why there is no mask
    retry: bool = False  # the error is temporary, and not caused by the grammar


def encode(message: Any) -> bytes:
    """`message` is made of built-in types."""
    data = marshal.dumps(message)
    return HEADER.pack(len(data)) + data


decode = marshal.loads
