"""The first stage, in its three forms: an audit's positions, follow-ups, one token on demand."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nlaudit.models.profile import Profile
from nlaudit.models.protocols import Reader
from nlaudit.options import AuditOptions
from nlaudit.rankers.base import RankerInputs
from nlaudit.rankers.groups import compute_role_mask
from nlaudit.results import Position, Result
from nlaudit.service.pipeline.cache import Cache
from nlaudit.service.pipeline.components import PipelineComponents
from nlaudit.service.pipeline.conversations import create_keyed_tasks, wait_for_earlier_turns
from nlaudit.service.pipeline.follow_ups import add_follow_ups
from nlaudit.service.pipeline.merging import merge_selections
from nlaudit.service.pipeline.notes import (
    NOTHING_READ_NOTE,
    format_limit_note,
    format_model_mismatch_note,
)
from nlaudit.service.pipeline.positions import build_requested_position
from nlaudit.service.pipeline.selection import GroupSelection, SelectionTask, run_tasks
from nlaudit.service.pipeline.validation import is_model_mismatch
from nlaudit.tokenization.tokenized_transcript import TEMPLATE, TokenizedTranscript
from nlaudit.transcript import Transcript


@dataclass(frozen=True)
class Selection:
    result: Result  # Status `running`, with the highest-ranked positions first.
    tokenized: TokenizedTranscript
    ranker_inputs: RankerInputs | None = None  # Set if selection ran a forward pass.
    # The reconstructor may need these positions' vectors, even if their explanations are cached.
    fidelity_positions: Sequence[Position] = ()


async def select_positions(
    components: PipelineComponents,
    reader: Reader | None,
    cache: Cache,
    transcript: Transcript,
    options: AuditOptions,
    audit_id: str,
) -> Selection:
    """Tokenize `transcript` and select each threat's positions. There may be none.

    `reader` may be None if `options.ranker` requires no forward pass.
    """
    profile, policies = components.profile, components.policies.create_policies(options)
    async with wait_for_earlier_turns(cache.scope, transcript):
        tokenized = await asyncio.to_thread(components.tokenizer.tokenize, transcript, options)
        result = _create_running_result(components, transcript, options, audit_id, tokenized)
        if not _has_auditable_text(tokenized, options):
            result.notes.append(NOTHING_READ_NOTE)
            return Selection(result, tokenized)
        tasks = await asyncio.to_thread(create_keyed_tasks, components, tokenized, policies)
        selections, inputs = await _resolve_tasks(profile, reader, cache, tokenized, tasks)
    is_exhaustive = options.budget == 1
    result.positions, omitted_count = await asyncio.to_thread(
        merge_selections, profile, tokenized, selections, is_exhaustive=is_exhaustive
    )
    result.selected, result.follow_ups = len(result.positions), None
    result.head_scores = {
        policy.threat.name: max(
            (s.head_score for t, s in selections if t.policy is policy), default=0
        )
        for policy in policies
        if policy.heads
    }
    if omitted_count:
        result.partial, result.notes = True, [*result.notes, format_limit_note(omitted_count)]
    # Another threat may have cached the explanation of a new peak, but not its vector.
    first_read_index = inputs.start_index if inputs and profile.reconstructor else len(tokenized)
    likely_evidence = [
        position
        for position in result.positions
        if position.index >= first_read_index
        and any(peak.score > result.thresholds[name] for name, peak in position.peaks.items())
    ]
    return Selection(result, tokenized, inputs, likely_evidence)


async def select_follow_ups(
    components: PipelineComponents, transcript: Transcript, options: AuditOptions, result: Result
) -> Selection:
    """Return the running `result`, whose positions are judged, plus its findings' neighbors."""
    profile = components.profile
    tokenized = await asyncio.to_thread(components.tokenizer.tokenize, transcript, options)
    extended = await asyncio.to_thread(add_follow_ups, profile, tokenized, options, result)
    reused_findings = [p for p in result.positions if p.reused and p.is_finding]
    return Selection(extended, tokenized, None, reused_findings if profile.reconstructor else ())


async def select_requested_position(
    components: PipelineComponents,
    transcript: Transcript,
    options: AuditOptions,
    audit_id: str,
    index: int,
) -> Selection:
    """Tokenize `transcript` and select only the token at `index`, which must be in range."""
    profile = components.profile
    tokenized = await asyncio.to_thread(components.tokenizer.tokenize, transcript, options)
    result = _create_running_result(components, transcript, options, audit_id, tokenized)
    result.positions, result.selected = [build_requested_position(profile, tokenized, index)], 1
    return Selection(result, tokenized, None, result.positions if profile.reconstructor else ())


async def compute_ranker_inputs(
    profile: Profile,
    reader: Reader,
    tokenized: TokenizedTranscript,
    signals: Collection[str],
    token_range: range | None = None,
    scope: str = "",
) -> RankerInputs:
    """Run a forward pass. Return `signals`, and the activations of `token_range` or all tokens."""
    token_range = token_range or range(len(tokenized))
    # The paper's lookback signal is constant before its single anchor, so anchor each message.
    anchors = tokenized.turn_starts[tokenized.turn]
    indices = np.arange(token_range.start, token_range.stop)
    output = await reader.read_activations(
        tokenized.ids, indices, scope=scope, signals=signals, anchors=anchors
    )
    median_norm = profile.activations.median_norm if profile.activations else None
    return RankerInputs(output.vectors, output.signals, median_norm, token_range.start)


async def _resolve_tasks(
    profile: Profile,
    reader: Reader | None,
    cache: Cache,
    tokenized: TokenizedTranscript,
    tasks: Mapping[str, SelectionTask],
) -> tuple[list[tuple[SelectionTask, GroupSelection]], RankerInputs | None]:
    """Return each task's cached or computed selection, and the output of any forward pass."""
    records = dict(zip(tasks, await cache.get_many(list(tasks)) if tasks else [], strict=True))
    pending = {key: task for key, task in tasks.items() if records[key] is None}
    inputs = None
    if reading := [task for task in pending.values() if task.policy.requires_forward_pass]:
        assert reader is not None
        signals = {signal for task in reading for signal in task.policy.ranker.required_signals}
        start = min(int(task.group.indices[0]) for task in reading)
        stop = max(int(task.group.indices[-1]) for task in reading) + 1
        inputs = await compute_ranker_inputs(
            profile, reader, tokenized, signals, range(start, stop), cache.scope
        )
    selections = {k: GroupSelection.model_validate_json(r) for k, r in records.items() if r}
    if pending:
        computed = await asyncio.to_thread(run_tasks, tokenized, list(pending.values()), inputs)
        selections |= dict(zip(pending, computed, strict=True))
        await cache.set_many(
            {key: selections[key].model_dump_json(exclude_defaults=True) for key in pending}
        )
    return [(task, selections[key]) for key, task in tasks.items()], inputs


def _has_auditable_text(tokenized: TokenizedTranscript, options: AuditOptions) -> bool:
    """If content was left out, such as an image, text outside the threats' roles is not enough."""
    is_text = tokenized.role != TEMPLATE
    if tokenized.partial:
        is_text &= compute_role_mask(tokenized, [r for t in options.threats for r in t.roles])
    return bool(is_text.any())


def _create_running_result(
    components: PipelineComponents,
    transcript: Transcript,
    options: AuditOptions,
    audit_id: str,
    tokenized: TokenizedTranscript,
) -> Result:
    result = components.calibration.create_queued_result(audit_id, options)
    result.status, result.tokens, result.partial = "running", len(tokenized), tokenized.partial
    result.notes, result.metadata = [*tokenized.notes, *result.notes], dict(transcript.metadata)
    if is_model_mismatch(components.profile, transcript):
        result.stand_in = True
        result.notes.append(format_model_mismatch_note(components.profile))
    return result
