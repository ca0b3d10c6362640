"""Keeps one tenant's streams and waiting requests from using all of a gateway's connections."""

from collections import Counter

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from nlaudit.service.api_keys import Keyring
from nlaudit.service.gateway.auth import get_bearer_token
from nlaudit.service.gateway.errors import RETRY_AFTER_HEADERS, ProblemError

# A tenant may have this many open requests for each connection that no tenant is using. So one
# busy tenant gets 80% of the connections, and two get 44% each.
_REQUESTS_PER_FREE_CONNECTION = 4


class TenantLimitMiddleware:
    """Answers 429 to a tenant that has its share of `max_connections`, if API keys are in use."""

    def __init__(self, app: ASGIApp, keyring: Keyring, max_connections: int) -> None:
        self._app, self._keyring, self._max_connections = app, keyring, max_connections
        self._open_counts: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keyring = self._keyring
        key = keyring.is_auth_required and keyring.find_key(get_bearer_token(Request(scope)))
        if not key:
            return await self._app(scope, receive, send)
        open_count = self._open_counts[key.tenant]
        free_count = self._max_connections - self._open_counts.total()
        if open_count >= _REQUESTS_PER_FREE_CONNECTION * free_count:
            detail = (
                f"This tenant has {open_count} open requests, which is its share of "
                f"max_connections={self._max_connections}."
            )
            response = ProblemError(429, detail, RETRY_AFTER_HEADERS).to_response()
            return await response(scope, receive, send)
        self._open_counts[key.tenant] += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._open_counts[key.tenant] -= 1
            if not self._open_counts[key.tenant]:
                del self._open_counts[key.tenant]
