"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    """The queue and the running requests are counted by their texts, of which a request has one for each choice."""

    def __init__(self) -> None:
        own = self.registry = CollectorRegistry()
        self.waiting = Gauge("specc_requests_waiting", "Texts and calls in the queue.", registry=own)
        self.running = Gauge("specc_requests_running", "Texts that have a slot, and calls that run.", registry=own)
        self.responses = Counter("specc_responses", "Responses, by their status.", ["status"], registry=own)
        self.prompt_tokens = Counter("specc_prompt_tokens", "Tokens of prompts and of encoded texts.", registry=own)
        self.reused_tokens = Counter("specc_reused_tokens", "Tokens of prompts that a slot had read.", registry=own)
        self.new_tokens = Counter("specc_generation_tokens", "Tokens of answers.", registry=own)
        self.first_token = Histogram(
            "specc_time_to_first_token_seconds", "From a request to its first token.", buckets=_SECONDS, registry=own
        )
        self.later_token = Histogram(
            "specc_time_per_output_token_seconds", "From a token to the next.", buckets=_SECONDS, registry=own
        )
