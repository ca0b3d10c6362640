"""The notifier role: creates webhook deliveries for new alerts, and sends those that are due."""

import asyncio
import contextlib
import logging
import random
import secrets
from collections.abc import Sequence, Set
from datetime import timedelta

from nlaudit.errors import InvalidInput
from nlaudit.formats import parse_body
from nlaudit.hashing import compute_digest
from nlaudit.results import Alert, Position
from nlaudit.service.audit_repository import AuditReader
from nlaudit.service.database.connection import Database
from nlaudit.service.database.errors import DatabaseError
from nlaudit.service.database.mutes import get_muted_hashes
from nlaudit.service.logs import bind_audit_id
from nlaudit.service.pipeline.passages import get_excerpt
from nlaudit.service.store.connection import RedisConnection
from nlaudit.service.store.consumer import Consumer, Job
from nlaudit.service.store.errors import StoreError
from nlaudit.service.store.keys import NOTIFICATIONS_STREAM, AuditKey
from nlaudit.service.store.webhooks import (
    WebhookOutbox,
    decode_notification,
    erase_delivery_details,
    list_due_outboxes,
    list_webhooks,
)
from nlaudit.service.webhooks.payloads import (
    Notification,
    build_slack_payload,
    build_standard_payload,
)
from nlaudit.service.webhooks.schemas import Attempt, Delivery, Webhook, get_utc_now
from nlaudit.service.webhooks.sender import WebhookSender
from nlaudit.service.webhooks.triggers import IncidentState, select_event

logger = logging.getLogger(__name__)

_CONCURRENCY = 16
_POLL_INTERVAL_S = 0.2
_MUTE_LOOKUP_TIMEOUT_S = 10
_BATCH_SIZE = 8  # Concurrent deliveries to one receiver, or alerts in one Slack message.
_OVERLOAD_STATUSES = (429, 502, 504)  # As defined by Standard Webhooks.
_THROTTLE_DELAY_S = 1.0  # After an overload status, and between Slack messages (1 per second).


async def run_notifier(
    connection: RedisConnection, database: Database, stop: asyncio.Event
) -> None:
    """Run the notifier role until `stop` is set, then drain for up to `drain_s`."""
    notifier = Notifier(connection, database)
    consumer = Consumer(connection, NOTIFICATIONS_STREAM, notifier.create_deliveries, _CONCURRENCY)
    logger.info("consuming jobs", extra={"event": "worker_ready", "role": "notifier"})
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(consumer.run(stop))
        send_task = tasks.create_task(notifier.send_until_stopped(stop))
        await stop.wait()
        await asyncio.wait([send_task], timeout=connection.settings.drain_s)
        send_task.cancel()


class Notifier:
    def __init__(self, connection: RedisConnection, database: Database) -> None:
        self._connection, self._database = connection, database
        self._settings = settings = connection.settings
        self._audits = AuditReader(connection, database)
        self._sender = WebhookSender(settings.webhook_allow, settings.webhook_timeout_s)
        self._active_outbox_names: set[str] = set()

    async def create_deliveries(self, job: Job) -> None:
        """Schedule a delivery to each webhook for which the alert in `job` is an event."""
        audit_key, alert, previous = decode_notification(job)
        webhooks = await list_webhooks(self._connection, audit_key.tenant)
        if not any(webhook.matches_threat(alert.threat) for webhook in webhooks):
            return
        hashes = (previous or IncidentState()).merge_alert(alert).passage_hashes
        muted_hashes = await self._get_muted_hashes(audit_key.tenant, hashes)
        for webhook in webhooks:
            if event := select_event(webhook, alert, previous, muted_hashes):
                # A deterministic id makes a redelivered job a no-op.
                id_parts = [event] if event == "alert.updated" else []
                delivery_id = compute_digest(webhook.id, audit_key.id, alert.id, *id_parts)
                delivery = Delivery(id=delivery_id, event=event, audit=audit_key.id, alert=alert)
                outbox = WebhookOutbox(self._connection, audit_key.tenant, webhook.id)
                await outbox.save_delivery(delivery, only_if_new=True)
        with contextlib.suppress(DatabaseError):
            if not await self._audits.get_state(audit_key):  # Erased while this job was running.
                await erase_delivery_details(self._connection, audit_key.tenant, [audit_key.id])

    async def _get_muted_hashes(self, tenant: str, hashes: Set[str]) -> set[str]:
        """Return the muted subset of `hashes`. A database outage must not hold back alerts."""
        try:
            async with asyncio.timeout(_MUTE_LOOKUP_TIMEOUT_S):
                return await get_muted_hashes(self._database, tenant, hashes)
        except DatabaseError, TimeoutError:
            logger.warning("notifying without checking mutes", extra={"event": "mutes_unavailable"})
            return set()

    async def send_until_stopped(self, stop: asyncio.Event) -> None:
        """Send due deliveries, with one task per webhook, until `stop` is set."""
        async with asyncio.TaskGroup() as tasks:
            while not stop.is_set():
                with contextlib.suppress(StoreError):  # The consumer logs Redis outages.
                    for outbox in await list_due_outboxes(self._connection):
                        if outbox.name not in self._active_outbox_names:
                            self._active_outbox_names.add(outbox.name)
                            tasks.create_task(self._drain_outbox(outbox, stop))
                await asyncio.sleep(_POLL_INTERVAL_S)

    async def _drain_outbox(self, outbox: WebhookOutbox, stop: asyncio.Event) -> None:
        owner, lease_s = secrets.token_hex(8), 2 * self._settings.webhook_timeout_s
        try:
            while not stop.is_set() and await outbox.acquire_lease(owner, lease_s):
                if not (webhook := await outbox.get_webhook()):
                    return await outbox.delete_webhook()  # Deleted after it was listed as due.
                deliveries = await outbox.list_due_deliveries(_BATCH_SIZE)
                delay_s = await self._send_batch(outbox, webhook, deliveries) if deliveries else 0
                await outbox.release_lease(owner, delay_s)
                if not deliveries:
                    return
        except Exception:
            fields = {"event": "webhook_skipped", "webhook": outbox.webhook_id}
            logger.exception("webhook skipped until its lease expires", extra=fields)
        finally:
            self._active_outbox_names.remove(outbox.name)

    async def _send_batch(
        self, outbox: WebhookOutbox, webhook: Webhook, deliveries: Sequence[Delivery]
    ) -> float:
        """Send `deliveries`, and return the delay before the next request to this receiver."""
        notifications = await asyncio.gather(
            *(self._build_notification(outbox, webhook, d) for d in deliveries)
        )
        requests: list[tuple[bytes, Sequence[Delivery]]]
        if webhook.format == "slack":
            requests = [(build_slack_payload(notifications), deliveries)]
        else:
            requests = [(build_standard_payload(n), [n.delivery]) for n in notifications]
        return max(
            await asyncio.gather(*(self._send_request(outbox, webhook, *r) for r in requests))
        )

    async def _send_request(
        self, outbox: WebhookOutbox, webhook: Webhook, body: bytes, deliveries: Sequence[Delivery]
    ) -> float:
        if webhook.disabled:
            attempt = Attempt(at=get_utc_now(), error="not sent: the webhook is disabled")
        else:
            attempt = await self._sender.send_payload(webhook, deliveries[0].id, body)
        if attempt.status == 410:
            await outbox.set_enabled(False)
        can_retry = not webhook.disabled and attempt.status != 410
        for delivery in deliveries:
            await self._record_attempt(outbox, delivery, attempt, can_retry)
        is_throttled = attempt.status in _OVERLOAD_STATUSES or webhook.format == "slack"
        return max(attempt.retry_after_s or 0, _THROTTLE_DELAY_S if is_throttled else 0)

    async def _build_notification(
        self, outbox: WebhookOutbox, webhook: Webhook, delivery: Delivery
    ) -> Notification:
        evidence, excerpt = [], ""
        if delivery.audit and (alert := delivery.alert):
            audit_key = AuditKey(outbox.tenant, delivery.audit)
            # An alert without its text is better than a late alert.
            with contextlib.suppress(DatabaseError, InvalidInput):
                if webhook.explanations:
                    evidence = await self._load_evidence(audit_key, alert)
                if webhook.excerpt and (body := await self._audits.get_body(audit_key)):
                    excerpt = await asyncio.to_thread(lambda: get_excerpt(parse_body(body), alert))
        public_url = self._settings.public_url or webhook.gateway
        return Notification(delivery, public_url, evidence, excerpt)

    async def _load_evidence(self, audit_key: AuditKey, alert: Alert) -> list[Position]:
        result = await self._audits.get_result(audit_key)
        positions, indices = result.positions if result else [], set(alert.evidence)
        return [p for p in positions if p.explanation and p.index in indices]

    async def _record_attempt(
        self, outbox: WebhookOutbox, delivery: Delivery, attempt: Attempt, can_retry: bool
    ) -> None:
        retry_delays_s = self._settings.webhook_retries_s[delivery.retries :] if can_retry else ()
        delivery.attempts.append(attempt)
        delivery.next_attempt = None
        if attempt.succeeded:
            delivery.state, outcome = "delivered", "delivered"
        elif retry_delays_s:
            # Jitter keeps deliveries that failed together from being retried together.
            delay_s = max(retry_delays_s[0] * random.uniform(0.9, 1.1), attempt.retry_after_s or 0)
            delivery.next_attempt, outcome = get_utc_now() + timedelta(seconds=delay_s), "failed"
            delivery.retries += 1
        else:
            delivery.state, outcome = "failed", "given_up"
        await outbox.save_delivery(delivery)
        self._connection.metrics.increment("webhook_attempts_total", outcome=outcome)
        fields = {
            "event": "webhook_attempt",
            "webhook": outbox.webhook_id,
            "status": attempt.status,
            "outcome": outcome,
        }
        level = logging.INFO if attempt.succeeded else logging.WARNING
        with bind_audit_id(delivery.audit, delivery.alert.metadata if delivery.alert else None):
            logger.log(level, "webhook attempt", extra=fields)
