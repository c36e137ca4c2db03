"""Limits on an answer's size, and on options whose costs multiply, such as n x tokens x logprobs."""

from paceline.v1 import generation_pb2 as pb
from paceline_services.errors import invalid_argument

# docs/api.md lists these limits. A token's logprob and each of its alternatives count as one logprob each.
MAX_LOGPROBS = 1 << 23  # 512 prompts of 8,000 tokens, scored as lm-eval does it, stay below this
MAX_HTTP_ANSWER_BYTES = 512 << 20
# Lower, as a gRPC message is serialised in one blocking call. 131,072 tokens with 20 alternatives fit.
MAX_GRPC_LOGPROBS = 3_000_000
MAX_GRPC_ANSWER_BYTES = 96 << 20
# max_tokens is often far above the real output length, so the up-front estimate caps it at this.
_COUNTED_OUTPUT_TOKENS = 4096
_MAX_ECHO_BYTES, _MAX_ECHOES_BYTES = 8 << 20, 64 << 20
_MAX_STOP_CHARACTERS = 1 << 20
_MAX_PREDICTIONS_CHARACTERS = 1 << 22

# How many logprobs to convert before yielding to the event loop: a millisecond or two of work.
SLICE_LOGPROBS = 512


def tokens_in_slice(alternatives: int) -> int:
    return SLICE_LOGPROBS // (1 + alternatives)


def count_logprobs(sampling: pb.SamplingOptions, prompt_tokens: int, prompts: int, *, whole: bool) -> int:
    """Estimates the logprobs held in memory: streamed output is not held. `prompt_tokens` is the total."""
    count = prompt_tokens * (1 + sampling.prompt_logprobs) if sampling.HasField("prompt_logprobs") else 0
    if whole and sampling.HasField("logprobs"):
        count += prompts * min(sampling.max_tokens, _COUNTED_OUTPUT_TOKENS) * (1 + sampling.logprobs)
    return count * (sampling.n or 1)


def check_logprobs(
    sampling: pb.SamplingOptions, prompt_tokens: int, prompts: int = 1, *, whole: bool
) -> None:
    if (count := count_logprobs(sampling, prompt_tokens, prompts, whole=whole)) > MAX_LOGPROBS:
        raise invalid_argument(
            _logprobs_field(sampling),
            f"asks for at least {count:,} logprobs (choices x tokens x (1 + alternatives)), and a request "
            f"may ask for {MAX_LOGPROBS:,}; lower n, max_tokens or the alternatives, or send fewer prompts",
        )


def check_grpc_logprobs(sampling: pb.SamplingOptions, prompt_tokens: int, *, whole: bool) -> None:
    """Limits one gRPC message: the whole answer or, in a stream, one choice's prompt logprobs."""
    check_logprobs(sampling, prompt_tokens, whole=whole)
    count = count_logprobs(sampling, prompt_tokens, 1, whole=whole) // (1 if whole else sampling.n or 1)
    if count > MAX_GRPC_LOGPROBS:
        remedy = "stream the answer, or lower n, max_tokens or" if whole else "lower"
        raise invalid_argument(
            _logprobs_field(sampling),
            f"asks for at least {count:,} logprobs in one gRPC message, which may hold "
            f"{MAX_GRPC_LOGPROBS:,}; {remedy} the alternatives",
        )


def check_echo(sampling: pb.SamplingOptions, sizes: list[int]) -> None:
    """`sizes` are the bytes of each prompt's text."""
    if (size := max(sizes)) > _MAX_ECHO_BYTES:
        problem = f"can repeat a prompt of at most {_MAX_ECHO_BYTES:,} bytes, got {size:,}"
        raise invalid_argument("sampling.echo", problem)
    if (size := sum(sizes) * (sampling.n or 1)) > _MAX_ECHOES_BYTES:
        problem = f"can repeat at most {_MAX_ECHOES_BYTES:,} bytes in all choices together, got {size:,}"
        raise invalid_argument("sampling.echo", problem)


def check_stops(sampling: pb.SamplingOptions, prompts_at_once: int) -> None:
    """Every running choice compares each new token with all of the stop strings."""
    choices, characters = prompts_at_once * (sampling.n or 1), sum(map(len, sampling.stop))
    if choices * characters > _MAX_STOP_CHARACTERS:
        raise invalid_argument(
            "sampling.stop",
            f"has {characters:,} characters for each of {choices:,} choices; "
            f"their product may be at most {_MAX_STOP_CHARACTERS:,}",
        )


def check_predictions(prediction: pb.Prediction, prompts: int) -> None:
    """Limits a prompt list: each prompt is its own verifier request, and tokenizes the prediction again."""
    if prompts * (characters := len(prediction.content)) > _MAX_PREDICTIONS_CHARACTERS:
        raise invalid_argument(
            "prediction",
            f"has {characters:,} characters for each of {prompts:,} prompts; "
            f"their product may be at most {_MAX_PREDICTIONS_CHARACTERS:,}",
        )


def check_growth(size: int, limit: int) -> None:
    """Limits a buffered answer as it grows, since its size cannot be known up front."""
    if size > limit:
        raise invalid_argument(
            "sampling.max_tokens",
            f"lets the answer grow past {limit:,} bytes, the most that the gateway holds; "
            "stream the answer, or ask for fewer tokens, choices or logprobs",
        )


def _logprobs_field(sampling: pb.SamplingOptions) -> str:
    return "sampling.prompt_logprobs" if sampling.HasField("prompt_logprobs") else "sampling.logprobs"
