"""Seeded requests over gRPC and HTTP, each returning all of its answer that a fault must not change."""

import json
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import httpx2

from paceline import AsyncClient

_WORDS = ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"]
# Options that both APIs spell alike, and that keep state from token to token.
_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 20, "min_p": 0.02},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"stop": ["e t", "Qx", "!?"], "min_tokens": 8, "ignore_eos": False},
    {"n": 2},
    {"logprobs": 2},
    {"structured_outputs": {"regex": "([a-f]{3}-[0-9]{2} ){12}"}},
]


@dataclass(frozen=True)
class Gateway:
    grpc: AsyncClient
    http: httpx2.AsyncClient


@dataclass(frozen=True)
class Job:
    prompt: str
    options: dict[str, Any]
    way: str  # "gRPC stream", "gRPC whole" or "HTTP stream"

    async def run(self, gateway: Gateway, on_part: Callable[[], None], *, speculation: bool = True) -> Any:
        """Returns each choice's tokens, text, logprobs and finish reason, and the token counts."""
        choices: dict[int, list[Any]] = {}

        def note(index: int, *delta: Any) -> None:
            on_part()
            so_far = choices.get(index, [[], "", [], ""])
            choices[index] = [old + new for old, new in zip(so_far, delta, strict=True)]

        over = self._over_http if self.way == "HTTP stream" else self._over_grpc
        return choices, await over(gateway, note, speculation)

    async def _over_grpc(
        self, gateway: Gateway, note: Callable[..., None], speculation: bool
    ) -> tuple[int, int]:
        options = self.options | {"speculation": speculation}
        options |= options.pop("structured_outputs", {})

        def take(part: Any) -> Any:
            for each in part.choices:
                logprobs = [entry.logprob for entry in each.logprobs]
                note(each.index, list(each.token_ids), each.text, logprobs, each.finish_reason or "")
            return part.usage

        if self.way == "gRPC whole":
            usage = take(await gateway.grpc.generate(self.prompt, **options))
        else:
            async with gateway.grpc.stream(self.prompt, **options) as parts:
                async for part in parts:
                    usage = take(part)
        return usage.prompt_tokens, usage.completion_tokens

    async def _over_http(
        self, gateway: Gateway, note: Callable[..., None], speculation: bool
    ) -> tuple[int, int]:
        body = self.options | {
            "prompt": self.prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            "speculation": {"enabled": speculation},
        }
        async with gateway.http.stream("POST", "/v1/completions", json=body) as response:
            if response.is_error:
                raise RuntimeError(f"{response.status_code}: {(await response.aread()).decode()}")
            async for line in response.aiter_lines():
                if line.startswith("data: {"):
                    if "error" in (chunk := json.loads(line.removeprefix("data: "))):
                        raise RuntimeError(chunk["error"]["message"])
                    for each in chunk["choices"]:
                        logprobs = (each["logprobs"] or {}).get("token_logprobs", [])
                        note(
                            each["index"],
                            each["token_ids"],
                            each["text"],
                            logprobs,
                            each["finish_reason"] or "",
                        )
        return chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]


def jobs(count: int, models: Sequence[str]) -> list[Job]:
    dice, ways = random.Random(0), ("gRPC stream", "HTTP stream", "gRPC stream", "gRPC whole")
    return [
        Job(
            " ".join(dice.choices(_WORDS, k=dice.randint(1, 150))),
            {"seed": index, "temperature": 1, "max_tokens": dice.randint(16, 200), "ignore_eos": True}
            | {"model": dice.choice(models)}
            | _OPTIONS[index % len(_OPTIONS)],
            ways[index % len(ways)],
        )
        for index in range(count)
    ]
