"""Create the FastAPI application and serve it with uvicorn."""

import asyncio
import contextlib
import functools
import logging
import math
import socket
from collections.abc import Iterator
from importlib.metadata import version
from typing import cast

import uvicorn
from fastapi import FastAPI, Request
from starlette.types import ASGIApp, Receive, Scope, Send

from nlaudit.service.gateway.auth import SameOriginMiddleware
from nlaudit.service.gateway.connections import ConnectionLimiter, LimitedHttpProtocol
from nlaudit.service.gateway.dependencies import Gateway
from nlaudit.service.gateway.errors import (
    DEFAULT_RESPONSES,
    add_exception_handlers,
    handle_exception,
)
from nlaudit.service.gateway.openapi import patch_openapi_document
from nlaudit.service.gateway.routes import (
    alerts,
    audits,
    health,
    history,
    litellm,
    marks,
    metrics,
    review,
    threats,
    traces,
    webhooks,
)
from nlaudit.service.gateway.tenant_limits import TenantLimitMiddleware
from nlaudit.service.store.metrics import report_metrics

logger = logging.getLogger(__name__)

# `history` precedes `audits`, whose `/audits/{id}` would match `/audits/export`.
_ROUTE_MODULES = (
    *(history, audits, litellm, traces),
    *(alerts, marks, threats, webhooks, review),
    *(health, metrics),
)


def create_app(gateway: Gateway) -> ASGIApp:
    """Return the application whose routes use `gateway`."""
    app = FastAPI(
        title="nlaudit",
        summary="Explains a model's activations at selected tokens, and alerts on threats.",
        version=version("nlaudit"),
        responses=DEFAULT_RESPONSES,
        redoc_url=None,
    )
    app.state.gateway = gateway
    for module in _ROUTE_MODULES:
        app.include_router(module.router)
    add_exception_handlers(app)
    patch_openapi_document(app)
    return SameOriginMiddleware(_AuditShortcut(app), gateway.keyring)


class _AuditShortcut:
    """Calls the handler of `POST /audit`, the busiest route, without FastAPI's middleware."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/audit" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        scope["app"] = self._app
        request = Request(scope, receive)
        try:
            response = await audits.create_audit(request)
        except Exception as error:
            response = await handle_exception(request, error)
            if response.status_code == 500:
                logger.exception("request failed", extra={"event": "request_failed"})
        await response(scope, receive, send)


class _UvicornServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # `nlaudit serve` handles signals, because it stops several roles in order.


async def run_gateway(gateway: Gateway, listener: socket.socket, stop: asyncio.Event) -> None:
    """Serve HTTP on `listener` until `stop` is set, then drain the open requests."""
    limiter = ConnectionLimiter(gateway.settings)
    config = uvicorn.Config(
        TenantLimitMiddleware(create_app(gateway), gateway.keyring, limiter.max_connections),
        http=cast("type[asyncio.Protocol]", functools.partial(LimitedHttpProtocol, limiter)),
        timeout_keep_alive=math.ceil(gateway.settings.idle_timeout_s),
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=round(gateway.settings.drain_s) + 2,
    )
    server = _UvicornServer(config)
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    logger.info("listening", extra={"event": "gateway_listening", "url": url})
    async with report_metrics(gateway.connection, "gateway"), asyncio.TaskGroup() as tasks:
        listener_task = tasks.create_task(gateway.change_listener.listen())
        timeout_task = tasks.create_task(limiter.enforce_timeouts())
        server_task = tasks.create_task(server.serve([listener]))
        await stop.wait()
        gateway.begin_shutdown()
        server.should_exit = True
        await server_task
        listener_task.cancel()
        timeout_task.cancel()
