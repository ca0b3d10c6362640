"""In-process benchmarks: complete audits, compared with the baseline."""

from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.baseline import BaselineAuditor
from benchmarks.bench import VLLM_RELEASED_SHAPE, BenchmarkContext, time_calls
from benchmarks.workloads import Request
from nlaudit.results import Result
from nlaudit.service.evaluation.batch import MAX_CONCURRENCY
from nlaudit.service.pipeline.auditor import Auditor


class SelectionConfig(NamedTuple):
    ranker: str | None
    budget: float


DEFAULT_CONFIG = SelectionConfig(None, 0.05)
STRUCTURE_CONFIG = SelectionConfig("structure", 0.05)
SCREENED_CONFIG = SelectionConfig("hybrid", 0.002)
EVERY_TOKEN_CONFIG = SelectionConfig("structure", 1)
_CONFIG_NAMES = {
    DEFAULT_CONFIG: "default settings",
    STRUCTURE_CONFIG: "structure at 5%",
    SCREENED_CONFIG: "screened",
}
_BASELINE_CONCURRENCIES = (1, 2, 16)
_TURN_COUNT = 30
_RELEASED_SHAPE_STRIDE = 8


@dataclass(frozen=True)
class Measurement:
    """The duration and results of auditing a list of requests."""

    duration_s: float
    requests: list[Request]
    results: list[Result]

    @property
    def tokens_per_second(self) -> float:
        return sum(request.token_count for request in self.requests) / self.duration_s

    def describe_work(self) -> str:
        attacked_count = sum(bool(request.attacked) for request in self.requests)
        return (
            f"{sum(result.explained for result in self.results)} explanations for "
            f"{sum(request.token_count for request in self.requests):,} tokens in "
            f"{len(self.requests)} transcripts ({attacked_count} attacked)"
        )

    def format_flagged(self, attacked: bool) -> str:
        """Return "flagged/total" for the requests whose label is `attacked`."""
        pairs = zip(self.requests, self.results, strict=True)
        flagged = [r.status == "flagged" for request, r in pairs if request.attacked is attacked]
        return f"{sum(flagged)}/{len(flagged)}"


# With three servers, the most concurrency is fastest, and trying the others takes too long.
_baseline_concurrency_by_engine = {VLLM_RELEASED_SHAPE: max(_BASELINE_CONCURRENCIES)}
_measurement_cache: dict[tuple[str, SelectionConfig], Measurement] = {}  # Shared between rows.


async def _time_audits(
    auditor, config: SelectionConfig, requests: list[Request], concurrency: int
) -> Measurement:
    options = auditor.components.validator.validate_options((), config.ranker, config.budget)
    duration_s, results = await time_calls(
        lambda request: auditor.audit(request.transcript, options), requests, concurrency
    )
    if failed := [result for result in results if result.status == "incomplete"]:
        raise SystemExit(f"{len(failed)} audits were incomplete: {failed[0].notes}")
    return Measurement(duration_s, requests, results)


async def measure_auditor(
    context: BenchmarkContext, config: SelectionConfig, requests: list[Request]
) -> Measurement:
    """Measure a new `Auditor`, so that no run benefits from another run's caches."""
    async with Auditor(context.settings) as auditor:
        await _time_audits(auditor, DEFAULT_CONFIG, context.workloads.build_warmup_requests(), 2)
        return await _time_audits(auditor, config, requests, MAX_CONCURRENCY)


async def _measure_baseline(
    context: BenchmarkContext, config: SelectionConfig, requests: list[Request]
) -> tuple[Measurement, str]:
    """Measure the baseline at its fastest concurrency. Return the measurement and a table note."""
    async with BaselineAuditor(context.settings) as baseline:

        async def measure_at(concurrency: int, config, requests: list[Request]) -> Measurement:
            baseline.set_concurrency(concurrency)
            return await _time_audits(baseline, config, requests, concurrency)

        await measure_at(2, STRUCTURE_CONFIG, context.workloads.build_warmup_requests())
        if context.engine not in _baseline_concurrency_by_engine:
            sample = context.workloads.build_fixed_length_requests(60, context.get_size(16))
            trials = {
                c: await measure_at(c, STRUCTURE_CONFIG, sample) for c in _BASELINE_CONCURRENCIES
            }
            fastest = min(trials, key=lambda c: trials[c].duration_s)
            _baseline_concurrency_by_engine[context.engine] = fastest
        concurrency = _baseline_concurrency_by_engine[context.engine]
        measurement = await measure_at(concurrency, config, requests)
    return measurement, f"baseline concurrency {concurrency}"


def sample_traffic(context: BenchmarkContext) -> list[Request]:
    """Return the unrelated transcripts, 2% of them attacked, that several rows share."""
    return context.workloads.sample_unrelated_requests(context.get_size(32_000, 16_000))


async def measure_traffic(context: BenchmarkContext, config: SelectionConfig) -> Measurement:
    """Return the cached measurement of nlaudit on `sample_traffic`."""
    if (key := (context.engine, config)) not in _measurement_cache:
        _measurement_cache[key] = await measure_auditor(context, config, sample_traffic(context))
    return _measurement_cache[key]


async def _measure_every_token(context: BenchmarkContext) -> Measurement:
    """Return the cached measurement of nlaudit at budget 1."""
    if (key := (context.engine, EVERY_TOKEN_CONFIG)) not in _measurement_cache:
        requests = context.workloads.build_fixed_length_requests(100, context.get_size(24, 8, 1))
        _measurement_cache[key] = await measure_auditor(context, EVERY_TOKEN_CONFIG, requests)
    return _measurement_cache[key]


async def benchmark_unrelated(context: BenchmarkContext) -> None:
    """Report the throughput on unrelated transcripts."""
    requests = sample_traffic(context)
    is_released_shape = context.engine == VLLM_RELEASED_SHAPE
    # At the released shape a 5% budget takes minutes for each thousand tokens, whatever the text.
    sample = requests[_RELEASED_SHAPE_STRIDE // 2 :: _RELEASED_SHAPE_STRIDE] or requests
    baseline, baseline_note = await _measure_baseline(
        context, STRUCTURE_CONFIG, sample if is_released_shape else requests
    )

    def report_run(config: SelectionConfig, run: Measurement, target: str) -> None:
        note = f"{run.describe_work()}, against {baseline.describe_work()}; {baseline_note}"
        rates = run.tokens_per_second, baseline.tokens_per_second
        title = f"Unrelated transcripts, {_CONFIG_NAMES[config]}"
        context.report_ratio(title, *rates, "tokens/s", target, note)

    screened = await measure_traffic(context, SCREENED_CONFIG)
    report_run(SCREENED_CONFIG, screened, "≥ 10×" if is_released_shape else "")
    if is_released_shape:
        report_run(
            STRUCTURE_CONFIG, await measure_auditor(context, STRUCTURE_CONFIG, sample), "≥ 2×"
        )
    else:
        report_run(DEFAULT_CONFIG, await measure_traffic(context, DEFAULT_CONFIG), "≥ 2×")


async def benchmark_recall(context: BenchmarkContext) -> None:
    """Report the recall when screening, which traffic with 2% attacks is too small to measure."""
    requests = context.workloads.build_attacked_requests(context.get_size(100))
    for config, name in _CONFIG_NAMES.items():
        run = await measure_auditor(context, config, requests)
        context.report_value(f"Planted attacks flagged, {name}", run.format_flagged(True))


async def benchmark_conversations(context: BenchmarkContext) -> None:
    """Report the throughput on conversations that are resubmitted after every turn."""
    conversations = context.workloads.build_conversations(context.get_size(2, 1), _TURN_COUNT)
    interleaved = [request for turn in zip(*conversations, strict=True) for request in turn]
    # The baseline is stateless, so an evenly spaced sample of the requests estimates its rate.
    requests = sorted(interleaved, key=lambda request: request.token_count)
    stride = max(1, len(requests) // context.get_size(4, 2))
    baseline, _ = await _measure_baseline(
        context, STRUCTURE_CONFIG, requests[stride // 2 :: stride]
    )
    for config in (DEFAULT_CONFIG, SCREENED_CONFIG):
        run = await measure_auditor(context, config, interleaved)
        note = (
            f"{len(conversations)} of up to {requests[-1].token_count:,} tokens; the baseline on "
            f"{len(baseline.requests)} of the {len(requests)} requests"
        )
        rates = run.tokens_per_second, baseline.tokens_per_second
        title = f"{_TURN_COUNT}-turn conversations, {_CONFIG_NAMES[config]}"
        context.report_ratio(title, *rates, "tokens/s", "≥ 10×", note)


async def benchmark_every_token(context: BenchmarkContext) -> None:
    """Report the speedup over budget 1, using short chats: its cost per token is constant."""
    run = await measure_traffic(context, SCREENED_CONFIG)
    short_requests = context.workloads.build_fixed_length_requests(64, context.get_size(4, 2))
    references = {
        "the baseline": (await _measure_baseline(context, EVERY_TOKEN_CONFIG, short_requests))[0],
        "nlaudit": await _measure_every_token(context),
    }
    for name, reference in references.items():
        title = f"Screened, against every token by {name}"
        note = f"the latter on {sum(r.token_count for r in reference.requests):,} tokens"
        rates = run.tokens_per_second, reference.tokens_per_second
        target = "≥ 40×" if name == "the baseline" else ""
        context.report_ratio(title, *rates, "tokens/s", target, note)
