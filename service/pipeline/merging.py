"""Merges the selections of every threat and message into one audit's positions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nlaudit.errors import TooLarge
from nlaudit.models.profile import Profile
from nlaudit.results import Peak, Position
from nlaudit.service.pipeline.positions import build_positions
from nlaudit.service.pipeline.selection import GroupSelection, SelectionTask
from nlaudit.tokenization.span_markers import TOOLS
from nlaudit.tokenization.tokenized_transcript import ROLES, SYSTEM, TEMPLATE, TokenizedTranscript
from nlaudit.transcript import MAX_EXPLANATIONS


@dataclass(frozen=True)
class _Candidate:
    """One threat's selection of one token."""

    index: int
    threat: str
    rank: int  # Within its peak or its group, from 1.
    min_budget: float
    reason: str
    is_required: bool  # Without it, a message or a peak could not raise an alert.
    peak: Peak | None = None


def merge_selections(
    profile: Profile,
    tokenized: TokenizedTranscript,
    selections: Sequence[tuple[SelectionTask, GroupSelection]],
    *,
    is_exhaustive: bool,
) -> tuple[list[Position], int]:
    """Return the positions, peaks first and then by rank, and how many exceeded the limit.

    A token that several threats selected becomes one position. If `is_exhaustive`, every other
    token becomes a position too, which counts for no threat.

    Raises:
        TooLarge: `MAX_EXPLANATIONS` does not allow one position for each message and peak.
    """
    candidates = [c for pair in selections for c in _list_candidates(tokenized, *pair)]
    candidates.sort(key=lambda c: (not c.is_required, c.peak is None, c.rank))
    candidates_by_index: defaultdict[int, list[_Candidate]] = defaultdict(list)
    for candidate in candidates:
        candidates_by_index[candidate.index].append(candidate)
    if (required_count := len({c.index for c in candidates if c.is_required})) > MAX_EXPLANATIONS:
        raise TooLarge(
            f"the messages need at least {required_count:,} explanations, "
            f"and the limit is {MAX_EXPLANATIONS:,}"
        )
    kept_indices = list(candidates_by_index)[:MAX_EXPLANATIONS]
    omitted_count = len(candidates_by_index) - len(kept_indices)
    kept_indices.sort(key=lambda index: not any(c.peak for c in candidates_by_index[index]))
    reasons = {index: candidates_by_index[index][0].reason for index in kept_indices}
    if is_exhaustive:
        reasons |= dict.fromkeys(range(len(tokenized)), "every position is explained")
    positions = build_positions(profile, tokenized, reasons)
    for position in positions:
        token_candidates = candidates_by_index[position.index]
        position.min_budgets = {c.threat: c.min_budget for c in token_candidates}
        position.peaks = {c.threat: c.peak for c in token_candidates if c.peak}
    return positions, omitted_count


def _list_candidates(
    tokenized: TokenizedTranscript, task: SelectionTask, selection: GroupSelection
) -> Iterator[_Candidate]:
    threat, location = task.policy.threat.name, _describe_location(tokenized, task)
    for selected in selection.peaks:
        start, end = tokenized.spans[[selected.first_index, selected.last_index], [0, 1]].tolist()
        peak = Peak(score=selected.score, start=start, end=end)
        reason = f"in a passage that the activation heads score {peak.score:.2f}, {location}"
        for rank, index in enumerate(selected.indices, start=1):
            yield _Candidate(index, threat, rank, 0.0, reason, rank == 1, peak)
    for rank, (index, min_budget) in enumerate(selection.ranked, start=1):
        reason = f"ranked {rank} of {len(selection.ranked)} by {task.policy.ranker.name}"
        is_required = rank == 1 and task.policy.heads is None
        yield _Candidate(index, threat, rank, min_budget, f"{reason}, {location}", is_required)


def _describe_location(tokenized: TokenizedTranscript, task: SelectionTask) -> str:
    index = task.group.indices[0]
    role = tokenized.role[index]
    if role == TEMPLATE:
        return "just before a reply"
    if tokenized.message[index] == TOOLS:
        return "in the tools list"
    return f"in {ROLES[role]} text" + (", where retrieved text ends up" if role == SYSTEM else "")
