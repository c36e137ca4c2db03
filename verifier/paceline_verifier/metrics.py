"""The verifier's metrics, under vLLM's names where it has one. No label value comes from a client."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from paceline_services.telemetry.buckets import LATENCY_BUCKETS
from paceline_verifier.sequence import Sequence

_REPLY_OUTCOMES = ("on_time", "ahead", "late", "stale", "invalid", "unknown_session", "declined")


class LabelledCounter:
    """A counter with the model's name filled in, and one more label."""

    def __init__(self, counter: Counter, model: str, *values: str) -> None:
        self._counter = counter
        self._model = model
        for value in values:  # so that a rate over them is 0, not missing
            self.labels(value)

    def labels(self, value: str) -> Counter:
        return self._counter.labels(self._model, value)


class VerifierMetrics:
    def __init__(self, registry: CollectorRegistry, model: str) -> None:
        def counter(name: str, meaning: str) -> Counter:
            return Counter(f"paceline_{name}_total", meaning, ["model_name"], registry=registry).labels(model)

        def labelled(name: str, meaning: str, label: str, *values: str) -> LabelledCounter:
            family = Counter(f"paceline_{name}_total", meaning, ["model_name", label], registry=registry)
            return LabelledCounter(family, model, *values)

        def gauge(name: str, meaning: str) -> Gauge:
            return Gauge(f"paceline_{name}", meaning, ["model_name"], registry=registry).labels(model)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"paceline_{name}_seconds",
                meaning,
                ["model_name"],
                buckets=LATENCY_BUCKETS,
                registry=registry,
            ).labels(model)

        self.running = gauge("num_requests_running", "Requests in the running batch.")
        self.waiting = gauge("num_requests_waiting", "Requests waiting for a place in the batch.")
        self.kv_usage = gauge("kv_cache_usage_perc", "The part of the KV pages that requests hold, 0 to 1.")
        self.preemptions = counter("num_preemptions", "Times that a request gave up its pages.")
        self.refused = counter("num_requests_refused", "Requests that found the queue full.")
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached or not.")
        self.generation_tokens = counter("generation_tokens", "Tokens generated.")
        self.prefix_queries = counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self.prefix_hits = counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self.finished = labelled(
            "request_success",
            "Finished requests.",
            "finished_reason",
            "stop",
            "length",
            "tool_calls",
            "abort",
            "error",
        )
        self.first_token = seconds("time_to_first_token", "From a request's arrival to its first token.")
        self.inter_token = seconds("inter_token_latency", "Between tokens; a round's tokens share its time.")
        self.end_to_end = seconds("e2e_request_latency", "From a request's arrival to its last token.")
        self.step = seconds(
            "step", "Time in forward passes. The rate of its sum is the verifier's utilisation."
        )

        self.rounds = counter("spec_decode_num_drafts", "Trees verified.")
        self.drafted = counter("spec_decode_num_draft_tokens", "Draft tokens verified.")
        self.accepted = counter("spec_decode_num_accepted_tokens", "Draft tokens that became output.")
        self.accepted_at = labelled(
            "spec_decode_num_accepted_tokens_per_pos", "Accepted tokens by depth, from 0.", "position", "0"
        )
        self.drafted_by = labelled(
            "spec_decode_source_draft_tokens", "Draft tokens verified.", "source", "lookup"
        )
        self.accepted_by = labelled(
            "spec_decode_source_accepted_tokens", "Draft tokens accepted.", "source", "lookup"
        )
        self.draft_wait = seconds("spec_decode_wait", "Time that steps waited for drafts.")
        self.draft_replies = labelled(
            "spec_decode_replies", "Replies from proposers.", "outcome", *_REPLY_OUTCOMES
        )
        self.missed_deadlines = counter(
            "spec_decode_missed_deadlines", "Drafts that a step gave up waiting for."
        )
        self.handshakes = labelled(
            "spec_decode_handshakes", "Handshakes with proposers.", "result", "accepted", "refused"
        )
        self.proposers = gauge("spec_decode_proposers_ready", "Proposers past the handshake.")
        self.known_proposers = gauge("spec_decode_proposers_known", "Proposers in any state.")
        self.saved = counter("spec_decode_saved_seconds", "Estimated steps that accepted drafts replaced.")
        self.spent = counter(
            "spec_decode_spent_seconds", "Waits for drafts, and the estimated cost of their rows."
        )

    def count_tokens(self, sequence: Sequence, count: int) -> None:
        """`count` is 0 for a request that only wants its prompt scored."""
        if not sequence.request.counted:
            return
        now, first = time.monotonic(), sequence.produced == count
        self.generation_tokens.inc(count)
        if first and not sequence.leader:
            self.first_token.observe(now - sequence.arrival)
            self.prompt_tokens.inc(len(sequence.request.prompt))
            self.prefix_queries.inc(len(sequence.request.prompt))
            self.prefix_hits.inc(sequence.cached_tokens or 0)
        elif not first:
            for _ in range(count):
                self.inter_token.observe((now - sequence.last_token_at) / count)
        sequence.last_token_at = now

    def count_round(self, sources: tuple[str, ...], path: list[int]) -> None:
        """`sources` has the source of each verified node, and `path` the accepted nodes."""
        self.rounds.inc()
        self.drafted.inc(len(sources))
        self.accepted.inc(len(path))
        for source in set(sources):
            self.drafted_by.labels(source).inc(sources.count(source))
            self.accepted_by.labels(source).inc(sum(sources[node] == source for node in path))
        for position in range(len(path)):
            self.accepted_at.labels(str(position)).inc()

    def count_request(self, sequence: Sequence) -> None:
        self.finished.labels(str(sequence.finish_reason)).inc()
        if sequence.finish_reason not in ("abort", "error"):
            self.end_to_end.observe(sequence.last_token_at - sequence.arrival)
