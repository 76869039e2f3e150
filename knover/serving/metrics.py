"""What /metrics reports, in Prometheus's format."""

import time
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter("requests", "Requests that have ended.", "route", "status")
        self.request_seconds = self._histogram("request_duration_seconds", "From a request's head to its end.", "route")
        self.active = self._gauge("requests_active", "Requests that are being worked on.")
        self.waiting = self._gauge("requests_waiting", "Requests in the queue.")
        self.queue_seconds = self._histogram("queue_duration_seconds", "How long requests waited in the queue.")
        self.first_token_seconds = self._histogram("time_to_first_token_seconds", "From the queue to a first token.")
        self.prompt_tokens = self._counter("prompt_tokens", "Tokens in prompts.")
        self.cached_tokens = self._counter("cached_prompt_tokens", "Tokens in prompts that came from the prefix cache.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated, in all the candidates.")
        self.connections = self._gauge("connections", "Open connections.")
        self.dropped_connections = self._counter("dropped_connections", "Connections that a limit closed.", "reason")

    def _counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(name, description, labels, namespace="knover", registry=self.registry)

    def _gauge(self, name: str, description: str) -> Gauge:
        return Gauge(name, description, namespace="knover", registry=self.registry)

    def _histogram(self, name: str, description: str, *labels: str) -> Histogram:
        return Histogram(name, description, labels, namespace="knover", registry=self.registry, buckets=_SECONDS)


@dataclass
class Usage:
    """What one request has taken so far, for its log line. It adds to the server's metrics as it goes."""

    metrics: Metrics
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    queue_seconds: float | None = None
    first_token_seconds: float | None = None
    _submitted: float = field(default_factory=time.monotonic)

    def leave_queue(self) -> None:
        if self.queue_seconds is None:
            self.queue_seconds = time.monotonic() - self._submitted
            self.metrics.queue_seconds.observe(self.queue_seconds)

    def add_prompt(self, tokens: int) -> None:
        self.prompt_tokens += tokens
        self.metrics.prompt_tokens.inc(tokens)

    def add_cached(self, tokens: int) -> None:
        self.cached_tokens += tokens
        self.metrics.cached_tokens.inc(tokens)

    def add_generated(self, tokens: int) -> None:
        self.generated_tokens += tokens
        self.metrics.generated_tokens.inc(tokens)
        if self.first_token_seconds is None:
            self.first_token_seconds = time.monotonic() - self._submitted
            self.metrics.first_token_seconds.observe(self.first_token_seconds)
