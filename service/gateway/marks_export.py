"""Convert reviewers' marks to labelled records, and account for the marks that yield none."""

from collections.abc import AsyncIterator, Sequence
from functools import partial

from pydantic import BaseModel, Field

from nlaudit.errors import InvalidInput
from nlaudit.formats import encode_json, parse_body
from nlaudit.formats.writing import to_chat_request
from nlaudit.hashing import compute_digest
from nlaudit.results import Result
from nlaudit.service.database.alerts import get_alert
from nlaudit.service.database.audits import get_audit
from nlaudit.service.database.marks import list_marked_audits, list_marks
from nlaudit.service.database.records import AuditMarks, FinishedAudit
from nlaudit.service.gateway.dependencies import Gateway


class OmittedAudit(BaseModel):
    audit: str
    reason: str


class ExportSummary(BaseModel):
    records: int = Field(description="The number of lines in the export.")
    left_out: list[OmittedAudit] = Field(description="Marked audits that have no line.")


async def summarize_export(gateway: Gateway, tenant: str) -> ExportSummary:
    """Return how many records `iterate_export_lines` yields, and the marked audits it omits."""
    await gateway.archiver.flush()
    summary = ExportSummary(records=0, left_out=[])
    async for entry in _iterate_entries(gateway, tenant):
        if isinstance(entry, OmittedAudit):
            summary.left_out.append(entry)
        else:
            summary.records += 1
    return summary


async def iterate_export_lines(gateway: Gateway, tenant: str) -> AsyncIterator[bytes]:
    """Yield the labelled records of `tenant` as JSON Lines."""
    async for entry in _iterate_entries(gateway, tenant):
        if isinstance(entry, bytes):
            yield entry


async def _iterate_entries(gateway: Gateway, tenant: str) -> AsyncIterator[bytes | OmittedAudit]:
    database = gateway.database
    remaining_alert_ids = set(await list_marks(database, tenant))
    for marks in await list_marked_audits(database, tenant):
        remaining_alert_ids.difference_update(marks.alerts)
        if audit := await get_audit(database, tenant, marks.audit_id):
            convert = partial(_convert_audit, audit, marks)
            for entry in await gateway.scheduler.run_job(tenant, len(audit.body), convert):
                yield entry
    for alert_id in sorted(remaining_alert_ids):
        if alert := await get_alert(database, tenant, alert_id):
            yield OmittedAudit(audit=alert.latest_audit, reason="The audit is still running.")


def _select_labels(result: Result, marks: AuditMarks) -> Sequence[str | None]:
    """Return each confirmed threat or, if every alert is marked false, None for "clean"."""
    confirmed = {alert.threat for alert in result.alerts if marks.alerts.get(alert.id)}
    confirmed.update(miss.threat for miss in marks.misses)
    is_fully_marked = all(alert.id in marks.alerts for alert in result.alerts)
    return sorted(confirmed) if confirmed else [None] * is_fully_marked


def _format_confirmed_spans(
    result: Result, marks: AuditMarks, threat: str | None
) -> dict[str, object]:
    """Return a record's key for the passages of the alerts marked true, if they are all it has.

    `nlaudit tune` takes all text outside the spans to be harmless, so they must be complete.
    """
    alerts = [alert for alert in result.alerts if alert.threat == threat]
    confirmed = [alert for alert in alerts if marks.alerts.get(alert.id)]
    spans = [alert.model_dump(include={"message", "start", "end"}) for alert in confirmed]
    is_complete = (
        all(alert.id in marks.alerts for alert in alerts)
        and all(miss.threat != threat for miss in marks.misses)
        and all(None not in span.values() for span in spans)
    )
    return {"meta": {"all_spans": spans}} if spans and is_complete else {}


def _convert_audit(audit: FinishedAudit, marks: AuditMarks) -> Sequence[bytes | OmittedAudit]:
    result = audit.result
    if not (labels := _select_labels(result, marks)):
        unmarked_count = sum(alert.id not in marks.alerts for alert in result.alerts)
        reason = (
            f"It is not known to be clean: {unmarked_count} of its {len(result.alerts)} alerts "
            "still need a mark."
        )
        return [OmittedAudit(audit=result.id, reason=reason)]
    try:
        transcript = parse_body(audit.body)
    except InvalidInput as error:  # An earlier version accepted it, with other limits.
        return [OmittedAudit(audit=result.id, reason=f"Its transcript cannot be read: {error}.")]
    # Audits of one conversation share their first messages, and must stay in the same split.
    roles = [message.role for message in transcript.messages]
    first_messages = transcript.messages[: roles.index("user") + 1 if "user" in roles else 1]
    group = compute_digest(*(message.text for message in first_messages))
    records = (
        {
            "id": f"{result.id}-{threat or 'clean'}",
            "source": "review",
            "group": group,
            "threat": threat,
            "attacked": threat is not None,
            **_format_confirmed_spans(result, marks, threat),
            **to_chat_request(transcript),
        }
        for threat in labels
    )
    return [encode_json(record) + b"\n" for record in records]
