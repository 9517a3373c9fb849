"""What the server tells its operator: Prometheus metrics, and a log line for each request."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from hotzone.server.api.cache_state import cache_state
from hotzone.server.api.usage import Usage
from hotzone.server.chat.service import Chat
from hotzone.server.chat.sessions.report import Report

log = logging.getLogger("hotzone")

_FIGURES = {
    "original_tokens": "Prompt tokens before compression",
    "prompt_tokens": "Prompt tokens after compression",
    "hot_tokens": "Tokens that should have been reusable",
    "preserved_tokens": "Hot tokens that were reused",
    "reused_tokens": "Tokens whose states were reused",
    "reused_bytes": "Bytes of reused states",
    "computed_tokens": "Prompt tokens that were computed",
    "prefill_seconds": "Device time spent on prompts",
}
_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
IGNORED_HEADER = "X-Hotzone-Ignored"


@dataclass
class Trace:
    """What is learnt about a request on its way, for its log line."""

    session: str | None = None
    """The client's own name for its session."""
    conversation: str | None = None
    """As the dashboard names it."""
    ignored: str = ""
    """The fields that were passed over although they could have changed the answer."""

    def __str__(self) -> str:
        parts = {
            "conversation": self.conversation,
            "session": _printable(self.session or "", 64),
            "ignored": self.ignored,
        }
        return "".join(f"; {name} {value}" for name, value in parts.items() if value)


def _printable(text: str, limit: int) -> str:
    """A client's text can neither start a line of the log nor steer the terminal that shows it."""
    shown = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text[:limit])
    return shown + "..." * (len(text) > limit)


class Metrics(Collector):
    def __init__(self, chat: Chat) -> None:
        self._chat, self._engine = chat, chat.engine
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._requests = Counter("hotzone_requests", "Generation requests", ["route", "outcome"], registry=registry)
        self._refusals = Counter("hotzone_refusals", "Requests answered with an error", ["status"], registry=registry)
        self._first_token, self._duration = (
            Histogram(f"hotzone_{name}_seconds", f"From arrival to the {end}", buckets=_SECONDS, registry=registry)
            for name, end in (("time_to_first_token", "first token"), ("request_duration", "last token"))
        )
        self._turns = Counter("hotzone_turns", "Chat turns", ["turn"], registry=registry)
        self._misses = Counter("hotzone_misses", "Chat turns that were not warm", ["reason"], registry=registry)
        self._figures = {
            name: Counter(f"hotzone_chat_{name}", about, registry=registry) for name, about in _FIGURES.items()
        }

    def refused(self, request: str, status: int, message: str, trace: Trace) -> None:
        self._refusals.labels(status).inc()
        log.warning("%s refused with %d: %s%s", _printable(request, 100), status, _printable(message, 300), trace)

    def record(self, route: str, outcome: str, *, usage: Usage | None, report: Report | None, trace: Trace) -> None:
        self._requests.labels(route, outcome).inc()
        if usage:
            self._first_token.observe(usage.first_token_seconds)
            self._duration.observe(usage.total_seconds)
        if report:
            self._record_turn(report)
        verdict = f"; {report.turn}{f' ({report.miss.reason})' if report.miss else ''}" if report else ""
        log.info("%s %s%s%s", route, usage or outcome, verdict, trace)

    def _record_turn(self, report: Report) -> None:
        self._turns.labels(report.turn).inc()
        if report.miss:
            self._misses.labels(report.miss.reason).inc()
        derived = {
            "preserved_tokens": min(report.reused_tokens, report.hot_tokens),
            "prefill_seconds": report.prefill_ms / 1000,
        }
        for name, counter in self._figures.items():
            counter.inc((vars(report) | derived)[name])

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        counts = asdict(stats.counters) | {"preemptions": stats.preemptions}
        for name, count in counts.items():
            yield CounterMetricFamily(f"hotzone_{name}", f"The engine's {name.replace('_', ' ')}", count)
        yield CounterMetricFamily(
            "hotzone_compressor_failures", "Results left as sent", self._chat.preparer.compressor_failures
        )
        yield GaugeMetricFamily("hotzone_requests_running", "Sequences being computed", stats.running)
        yield GaugeMetricFamily("hotzone_requests_waiting", "Sequences waiting for room", stats.waiting)
        memory = GaugeMetricFamily("hotzone_cache_bytes", "KV cache memory", labels=["tier", "state"])
        hits = CounterMetricFamily("hotzone_cache_hits", "Prompts reused, or blocks brought back", labels=["tier"])
        evictions = CounterMetricFamily("hotzone_cache_evictions", "Blocks evicted", labels=["tier"])
        for name, tier in cache_state(self._engine)["tiers"].items():
            hits.add_metric([name], tier["hits"])
            evictions.add_metric([name], tier["evictions"])
            for state, size in tier["bytes"].items():
                memory.add_metric([name, state], size)
        yield from (memory, hits, evictions)
