"""Health checks for `nlaudit doctor`. They use the same code paths as `nlaudit serve`.

A check function returns a description on success. It raises `DiagnosticWarning` if the component
works but is configured unsafely, and any other exception if it does not work.
"""

import asyncio
import shutil
from collections.abc import Callable, Collection, Coroutine, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nlaudit.errors import NlauditError, SetupError
from nlaudit.models.profile import load_profile
from nlaudit.models.verbalizer.config import load_verbalizer_config
from nlaudit.service.api_keys import Keyring
from nlaudit.service.database.connection import Database
from nlaudit.service.engines import EngineFactory, closing_engine
from nlaudit.service.gateway.auth import is_loopback
from nlaudit.service.pipeline.components import load_components
from nlaudit.service.settings import Settings
from nlaudit.service.store.connection import RedisConnection, estimate_memory_mb
from nlaudit.service.store.database_users import DatabaseUser, check_database_user
from nlaudit.service.store.embedded_redis import EmbeddedRedis
from nlaudit.service.store.errors import StoreError
from nlaudit.threats import Threat

_EMBEDDED_REDIS_TIMEOUT_S = 60  # Allows for replaying the append-only file.
_MIN_FREE_DISK_BYTES = 2**30
_PROBE_THREAT = Threat(name="food", question="Is it about food?", claim="This is about food.")
_PROBE_EXPLANATIONS = ["A recipe for bread.", "A ferry timetable."]  # Positive, negative.


class DiagnosticWarning(Exception):
    """A component works but is configured unsafely. The message gives the risk and the fix."""


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check. On failure, `messages` holds the cause and a suggested fix."""

    name: str
    status: Literal["ok", "warn", "FAIL"]
    messages: tuple[str, ...]


@dataclass(frozen=True)
class _Check:
    name: str
    roles: Collection[str]  # The roles that require the component. Empty for all roles.
    function: Callable[[Settings, EngineFactory], Coroutine[None, None, str]]
    hint: str


def run_checks(
    settings: Settings, engine_factory: EngineFactory, roles: Collection[str]
) -> Iterator[CheckResult]:
    """Check each component that `roles` require, and yield the results in order."""
    for check in _CHECKS:
        if check.roles and not set(check.roles).intersection(roles):
            continue
        try:
            description = asyncio.run(check.function(settings, engine_factory))
        except DiagnosticWarning as warning:
            yield CheckResult(check.name, "warn", (str(warning),))
        except Exception as error:
            yield CheckResult(check.name, "FAIL", (_format_error(error), check.hint))
            if check.name == "profile":  # The remaining checks load the profile's models.
                return
        else:
            yield CheckResult(check.name, "ok", (description,))


def _format_error(error: Exception) -> str:
    if isinstance(error, ExceptionGroup):
        return _format_error(error.exceptions[0])
    return str(error) if isinstance(error, NlauditError) else f"{type(error).__name__}: {error}"


async def _check_redis(settings: Settings, _: EngineFactory) -> str:
    if not settings.redis_url:
        return await _check_embedded_redis(settings)
    connection = RedisConnection(settings, settings.redis_url)
    try:
        version, info = await connection.check_server(), await connection.get_server_info()
        await connection.check_memory()
    finally:
        await connection.close()
    if info.maxmemory and info.maxmemory_policy != "noeviction":
        raise DiagnosticWarning(
            f"maxmemory-policy={info.maxmemory_policy} can evict accepted audits: "
            "set `maxmemory-policy noeviction`"
        )
    if not info.aof_enabled:
        raise DiagnosticWarning(
            "a crash would lose accepted audits: set `appendonly yes` and `appendfsync always`"
        )
    required_mb = estimate_memory_mb(settings)
    if 0 < info.maxmemory < required_mb * 2**20:
        raise DiagnosticWarning(
            f"maxmemory is {info.maxmemory // 2**20} MiB, but a full queue and cache need about "
            f"{required_mb} MiB: raise it, or lower NLAUDIT_CACHE_MB and NLAUDIT_MAX_QUEUE_MB"
        )
    return f"version {version}, at NLAUDIT_REDIS_URL"


async def _check_embedded_redis(settings: Settings) -> str:
    """Connect to the embedded Redis of a running `serve`, or start one temporarily."""
    server = EmbeddedRedis(settings)
    connection = RedisConnection(settings, server.url, retry_forever=True)
    async with server.run():
        try:
            version = await asyncio.wait_for(connection.check_server(), _EMBEDDED_REDIS_TIMEOUT_S)
        except TimeoutError:
            raise SetupError(
                f"embedded Redis did not respond within {_EMBEDDED_REDIS_TIMEOUT_S} s"
            ) from None
        finally:
            await connection.close()
    return f"version {version}, embedded, in {settings.data_dir}"


async def _check_database(settings: Settings, _: EngineFactory) -> str:
    database = Database(settings)
    try:
        await database.upgrade_schema()
        user = DatabaseUser.create(database.is_sqlite, await database.get_instance_id())
        size_mb = await database.get_size_bytes() / 2**20
    finally:
        await database.close()
    await _check_database_is_shared(settings, user)
    if not database.is_sqlite:
        return f"PostgreSQL at NLAUDIT_DATABASE_URL, {size_mb:,.0f} MiB"
    if (free_bytes := shutil.disk_usage(database.path).free) < _MIN_FREE_DISK_BYTES:
        raise DiagnosticWarning(
            f"only {free_bytes // 2**20} MiB are free on the disk of {database.path}: "
            "free some, or lower NLAUDIT_RETENTION_S"
        )
    return f"SQLite in {settings.data_dir}, {size_mb:,.0f} MiB"


async def _check_database_is_shared(settings: Settings, user: DatabaseUser) -> None:
    try:
        connection = RedisConnection(settings, settings.redis_url or EmbeddedRedis(settings).url)
    except SetupError:
        return  # The Redis check reports its own failures.
    try:
        with suppress(StoreError):
            await check_database_user(connection, user)
    finally:
        await connection.close()


async def _check_access(settings: Settings, _: EngineFactory) -> str:
    if not Keyring(settings).is_auth_required:
        if not is_loopback(settings.host):
            raise SetupError(f"host={settings.host} is not loopback, so API keys are required")
        return "no API keys, so loopback only"
    if not settings.metrics_token:
        raise DiagnosticWarning(
            "/metrics is inaccessible when API keys are enabled: set NLAUDIT_METRICS_TOKEN"
        )
    return "API keys are required"


async def _check_profile(settings: Settings, _: EngineFactory) -> str:
    profile = load_components(settings).profile
    return f"{profile.name}, watching for {', '.join(profile.watch)}"


async def _check_reader(settings: Settings, engine_factory: EngineFactory) -> str:
    components = load_components(settings)
    settings, profile = components.settings, components.profile
    # Open each server separately, because a pool would skip one that is unreachable.
    for url in settings.reader_urls or [""]:
        server_settings = settings.model_copy(update={"reader_url": url})
        reader = await engine_factory.open_reader(server_settings, profile)
        async with closing_engine(reader):
            output = await reader.read_activations(np.arange(16), np.array([15]))
        if not load_verbalizer_config(profile.verbalizer).prepare_embeddings(output.vectors):
            raise SetupError(f"block {profile.block} of {profile.model} outputs zeros or NaN")
    return f"block {profile.block} of {profile.model}"


async def _check_verbalizer(settings: Settings, engine_factory: EngineFactory) -> str:
    profile, urls = load_profile(settings.profile), settings.verbalizer_urls
    # Open each replica separately, because a pool would skip one that is unreachable.
    for url in urls or [""]:
        replica_settings = settings.model_copy(update={"verbalizer_url": url})
        await (await engine_factory.open_verbalizer(replica_settings, profile)).close()
    return f"passed the startup probe, {'on every replica' if urls else 'in process'}"


async def _check_judge(settings: Settings, engine_factory: EngineFactory) -> str:
    profile = load_profile(settings.profile)
    async with closing_engine(await engine_factory.open_judge(settings, profile)) as judge:
        positive, negative = await judge.score_explanations(_PROBE_EXPLANATIONS, _PROBE_THREAT)
    if positive is None or negative is None:
        raise SetupError(f"{judge.name} returned no verdict for the probe question")
    if positive <= negative:
        raise DiagnosticWarning(
            f"{judge.name} scored the positive probe {positive:.2f} and the negative probe "
            f"{negative:.2f}: use a more accurate model"
        )
    return f"{judge.name} answered the probe question correctly"


async def _check_reconstructor(settings: Settings, engine_factory: EngineFactory) -> str:
    profile = load_profile(settings.profile)
    if (reconstructor := await engine_factory.open_reconstructor(settings, profile)) is None:
        return "none is configured, so evidence has no fidelity"
    vectors = np.ones((1, load_verbalizer_config(profile.verbalizer).hidden_size), np.float32)
    async with closing_engine(reconstructor):
        if await reconstructor.compute_fidelity(_PROBE_EXPLANATIONS[:1], vectors) == [None]:
            raise SetupError(f"{profile.reconstructor} outputs NaN")
    return "reconstructed a probe explanation"


_CHECKS = (
    _Check(
        "Redis",
        (),
        _check_redis,
        "Set NLAUDIT_REDIS_URL to a running Redis 7 or newer that accepts writes. "
        "If it is unset, `serve` starts the installed Redis in --data-dir.",
    ),
    _Check(
        "database",
        ["gateway", "notifier"],
        _check_database,
        "Set NLAUDIT_DATABASE_URL to a running PostgreSQL database that this user may create "
        "tables in. If it is unset, --data-dir must be writable.",
    ),
    _Check("access", ["gateway"], _check_access, "Create a key with `nlaudit keys create TENANT`."),
    _Check(
        "profile",
        (),
        _check_profile,
        "Set --profile or NLAUDIT_PROFILE to a built-in name or a file; see docs/profiles.md.",
    ),
    _Check(
        "reader",
        ["reader"],
        _check_reader,
        "Check the profile's `model` and `block`, and that NLAUDIT_DEVICE has enough memory. "
        "Each server in NLAUDIT_READER_URL must be running: see docs/vllm.md.",
    ),
    _Check(
        "verbalizer",
        ["explainer"],
        _check_verbalizer,
        "Check the profile's `verbalizer`. Each server in NLAUDIT_VERBALIZER_URL must be "
        "running the command that `nlaudit export DIR` prints.",
    ),
    _Check(
        "judge",
        ["explainer"],
        _check_judge,
        "Check the profile's `judge`, or start the OpenAI-compatible server configured by "
        "NLAUDIT_JUDGE_URL, NLAUDIT_JUDGE_MODEL and NLAUDIT_JUDGE_KEY.",
    ),
    _Check(
        "fidelity",
        ["explainer"],
        _check_reconstructor,
        "Check that the profile's `reconstructor` belongs to its `verbalizer`, or set it to null.",
    ),
)
