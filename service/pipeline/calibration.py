"""Resolves the alert thresholds that apply to an audit's options."""

import hmac
import json
import threading

from cachetools import LRUCache, cached

from nlaudit.hashing import compute_digest
from nlaudit.models.profile import Profile
from nlaudit.options import AuditOptions
from nlaudit.rankers.registry import HYBRID
from nlaudit.results import ON_TASK, Result
from nlaudit.service.pipeline.notes import (
    format_no_heads_note,
    format_uncalibrated_note,
    format_unvalidated_note,
)
from nlaudit.service.pipeline.policies import PolicyFactory, SelectionPolicy
from nlaudit.service.settings import Settings
from nlaudit.threats import Threat

_MAX_CACHED_TEMPLATES = 64


class CalibrationResolver:
    """Matches each threat's selection policy to the profile's calibrations by fingerprint."""

    def __init__(
        self, settings: Settings, profile: Profile, policies: PolicyFactory, seed: str
    ) -> None:
        self._profile, self._policies, self._seed = profile, policies, seed
        self._judge_id = _compute_judge_id(settings, profile)
        self._get_result_template = cached(LRUCache(_MAX_CACHED_TEMPLATES), lock=threading.Lock())(
            self._build_result_template
        )

    def compute_fingerprint(self, policy: SelectionPolicy) -> str:
        """Return a digest of every input to a threat's scores except the ranker name and budget."""
        # The profile's definition, so that the secret word does not change the fingerprint.
        threat = self._profile.find_threat(policy.threat.name) or policy.threat
        unused_fields = {"threshold"} if policy.heads else {"threshold", "screening"}
        return compute_digest(
            self._profile.fingerprint,
            self._judge_id,
            policy.rule.model_dump_json(exclude=unused_fields),
            "" if policy.heads else str(policy.rule.min_finding_count),
            threat.model_dump_json(),
            policy.weights_fingerprint,
        )

    def resolve_threshold(self, policy: SelectionPolicy) -> tuple[float, bool]:
        """Return the threshold for `policy`, and whether its false-alert rate is known.

        A smaller budget never scores higher, so a calibration also bounds the rate at every smaller
        budget. A larger budget keeps the threshold, so as to lose no alert, but its rate is
        unknown. With heads, scores do not depend on the budget.
        """
        requested = (policy.threat.name, policy.ranker_name, self.compute_fingerprint(policy))
        entries = [
            entry
            for entry in self._profile.calibrations
            if (entry.threat, entry.ranker, entry.fingerprint) == requested
        ]
        covering = [entry for entry in entries if policy.heads or entry.budget >= policy.budget]
        applicable = covering or sorted(entries, key=lambda entry: entry.budget)[-1:]
        threshold = max((entry.threshold for entry in applicable), default=policy.rule.threshold)
        return max(threshold, get_min_threshold(policy)), bool(covering)

    def create_queued_result(self, audit_id: str, options: AuditOptions) -> Result:
        """Return a result with status `queued`, and the thresholds and notes for `options`."""
        template = self._get_result_template(options)
        return template.model_copy(update={"id": audit_id, "notes": list(template.notes)})

    def _build_result_template(self, options: AuditOptions) -> Result:
        thresholds, notes, is_calibrated = {}, [], True
        for policy in self._policies.create_policies(options):
            name = policy.threat.name
            thresholds[name], has_known_rate = self.resolve_threshold(policy)
            if not has_known_rate:
                is_calibrated = False
                notes.append(format_uncalibrated_note(name))
            if options.ranker == HYBRID and not policy.heads:
                notes.append(format_no_heads_note(name))
            if name not in self._profile.validated:
                notes.append(format_unvalidated_note(name))
        return Result(
            id="",
            status="queued",
            profile=self._profile.name,
            ranker=options.ranker,
            budget=options.budget,
            threats=list(thresholds),
            questions={
                threat.name: self._compute_question_id(threat) for threat in options.threats
            },
            thresholds=thresholds,
            calibrated=is_calibrated,
            notes=notes,
        )

    def _compute_question_id(self, threat: Threat) -> str:
        """Return an HMAC: a plain hash would expose the secret word to a dictionary attack."""
        digest = hmac.digest(self._seed.encode(), threat.model_dump_json().encode(), "sha256")
        return digest[:8].hex()


def get_min_threshold(policy: SelectionPolicy) -> float:
    """Return the lowest threshold above which every score is backed by a finding."""
    return policy.rule.screening if policy.heads else ON_TASK


def _compute_judge_id(settings: Settings, profile: Profile) -> str:
    judge = profile.judge
    # `nlaudit tune` calibrates for an endpoint judge without connecting to it.
    if settings.judge_url or judge.kind == "endpoint":
        body = json.dumps(settings.judge_body, sort_keys=True)
        return f"endpoint {settings.judge_model or judge.model} {body}"
    return judge.compute_identity()
