"""The in-process reader: extracts activations and signals in one forward pass per window."""

import asyncio
from collections.abc import Collection, Generator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nlaudit.arrays import FloatArray, IntArray
from nlaudit.errors import InvalidInput
from nlaudit.hashing import compute_digest
from nlaudit.models.devices import resolve_device, select_dtype
from nlaudit.models.profile import Profile
from nlaudit.models.protocols import ReaderOutput, validate_signals
from nlaudit.models.reader.activation_signals import (
    MAX_STATS_TOKENS,
    compute_activation_signal,
    compute_activation_stats,
)
from nlaudit.models.reader.int8 import is_int8_faster, quantize_linear_layers
from nlaudit.models.reader.loading import load_config, load_model
from nlaudit.models.reader.model_runner import PrefillRequest, PrefillRunner
from nlaudit.models.reader.page_keys import compute_page_keys
from nlaudit.models.reader.prefix_cache import PrefixCache
from nlaudit.models.reader.scheduler import Scheduler
from nlaudit.models.reader.signals import compute_w_signal
from nlaudit.models.reader.validation import validate_indices
from nlaudit.models.reader.windows import Window, split_into_windows
from nlaudit.signals import ACTIVATION_SIGNALS

# Tokens per batch: enough to saturate the device while keeping scheduling latency low.
_CPU_TOKEN_BUDGET, _GPU_TOKEN_BUDGET = 512, 4096
_CPU_CONTENDED_TOKEN_BUDGET = 64  # About one short chat, so that a step delays it little.
# One computation produces both, so they are always requested together.
_ATTENTION_MASS_SIGNALS = frozenset({"lookback_ratio", "sink_drain"})
_ANCHORED_SIGNALS = _ATTENTION_MASS_SIGNALS | {"w"}


@dataclass(frozen=True)
class _ReadRequest:
    """Validated arguments of `read_activations`."""

    token_ids: IntArray
    positions: IntArray
    scope: str
    signals: tuple[str, ...]
    anchors: IntArray | None
    """None unless a requested signal uses anchors."""


class LocalReader:
    """Runs the audited model in process. Implements `Reader`.

    Args:
        profile: Specifies the model, adapter, block and context length.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        cache_mb: Prefix cache size in MiB; 0 disables the cache.
        dtype: Model precision. Defaults to the fastest one for the device that `profile` allows.
        load_all_layers: Load every layer. Otherwise loading stops at `profile.block`, and a
            request for a signal that needs later layers raises `InvalidInput`.
    """

    def __init__(
        self,
        profile: Profile,
        device: str = "auto",
        cache_mb: int = 1024,
        dtype: torch.dtype | None = None,
        *,
        load_all_layers: bool = False,
    ) -> None:
        self._profile = profile
        self._config = load_config(profile).get_text_config()
        torch_device = resolve_device(device)
        model_dtype = dtype or select_dtype(torch_device)
        self._has_all_layers = load_all_layers
        model = load_model(profile, torch_device, model_dtype, load_all_layers)
        if profile.int8 and dtype is None and is_int8_faster(torch_device, model_dtype):
            quantize_linear_layers(model.get_decoder())
        runner = PrefillRunner(model, profile.block, load_all_layers)
        token_budgets = (_CPU_TOKEN_BUDGET, _CPU_CONTENDED_TOKEN_BUDGET)
        if torch_device.type == "cuda":
            token_budgets = (_GPU_TOKEN_BUDGET, _GPU_TOKEN_BUDGET)
        cache = PrefixCache(cache_mb << 20)
        self._scheduler = Scheduler(runner, cache, profile.context, *token_budgets)

    async def read_activations(
        self,
        token_ids: IntArray,
        positions: IntArray,
        *,
        scope: str = "",
        signals: Collection[str] = (),
        anchors: IntArray | None = None,
    ) -> ReaderOutput:
        """Return activations at `positions` and per-token `signals`; see `Reader`."""
        request = _ReadRequest(
            token_ids=np.array(token_ids, np.int64),
            positions=np.array(positions, np.int64),
            scope=scope,
            signals=tuple(signals),
            anchors=None if _ANCHORED_SIGNALS.isdisjoint(signals) else anchors,
        )
        # Validate first: an invalid request would fail every other request in its batch.
        validate_indices(request.token_ids, request.positions, self._config.vocab_size)
        validate_signals(signals, has_all_layers=self._has_all_layers)
        _validate_anchors(request)
        return await asyncio.wrap_future(
            self._scheduler.submit_job(self._read_windows(request), scope)
        )

    async def evict_scope(self, scope: str) -> None:
        """Remove the cached prefixes of `scope`. Its reads in progress are not cached either."""
        await asyncio.wrap_future(self._scheduler.submit_eviction(_get_key_prefix(scope)))

    async def close(self) -> None:
        """Wait for the current batch, fail pending requests and release the model."""
        await asyncio.to_thread(self._scheduler.close)

    def _read_windows(self, request: _ReadRequest) -> Generator[PrefillRequest, None, ReaderOutput]:
        """Yield one prefill per window. The scheduler thread completes each before resuming."""
        token_count, positions = len(request.token_ids), request.positions
        activation_signals = set(request.signals).intersection(ACTIVATION_SIGNALS)
        forward_signals = frozenset(request.signals) - activation_signals - {"w"}
        if request.anchors is not None:
            forward_signals |= _ATTENTION_MASS_SIGNALS
        vectors = np.empty((len(positions), self._config.hidden_size), np.float32)
        signals: dict[str, FloatArray] = {
            name: np.empty(token_count, np.float32) for name in forward_signals | activation_signals
        }
        stats = self._profile.activations
        for window in split_into_windows(token_count, self._profile.context):
            in_window = (positions >= window.start) & (positions < window.stop)
            if not request.signals and not in_window.any():
                continue
            offsets = window.find_offsets(positions[in_window])
            length = len(window.token_indices) if request.signals else int(offsets.max()) + 1
            prefill = _create_prefill(request, window, length, forward_signals)
            yield prefill
            outputs = prefill.state["output"]
            vectors[in_window] = _to_numpy(outputs[torch.tensor(offsets, device=outputs.device)])
            window_signals = {name: prefill.get_signal(name) for name in forward_signals}
            for name in activation_signals:
                stats = stats or compute_activation_stats(torch, outputs[:MAX_STATS_TOKENS])
                window_signals[name] = compute_activation_signal(torch, name, outputs, stats)
            new_token_count = window.stop - window.start
            for name, values in window_signals.items():
                signals[name][window.start : window.stop] = _to_numpy(values[-new_token_count:])
            # Free device memory now: the next window may stay queued for a long time.
            del outputs
            prefill.state.clear()
        if "w" in request.signals:
            signals["w"] = compute_w_signal(signals["sink_drain"], signals["lookback_ratio"])
        return ReaderOutput(vectors, {name: signals[name] for name in request.signals})


def _validate_anchors(request: _ReadRequest) -> None:
    token_count = len(request.token_ids)
    anchor_count = 0 if request.anchors is None else len(request.anchors)
    if not _ANCHORED_SIGNALS.isdisjoint(request.signals) and anchor_count != token_count:
        raise InvalidInput(
            f"lookback_ratio, sink_drain and w require one anchor per token: "
            f"got {anchor_count} anchors for {token_count} tokens"
        )


def _create_prefill(
    request: _ReadRequest, window: Window, length: int, signals: frozenset[str]
) -> PrefillRequest:
    """Return the prefill for the first `length` tokens of `window`."""
    token_indices = window.token_indices[:length]
    cache_inputs = token_ids = request.token_ids[token_indices]
    anchors = None
    if request.anchors is not None:
        # All anchors after their token are equivalent. One sentinel lets more prefixes match.
        anchors = request.anchors[token_indices]
        is_after_token = anchors > token_indices
        anchors = np.where(is_after_token, np.iinfo(np.int64).max, window.find_offsets(anchors))
        cache_inputs = np.column_stack([token_ids, anchors])
    key_prefix = _get_key_prefix(request.scope)
    page_keys = [key_prefix + key for key in compute_page_keys(repr(sorted(signals)), cache_inputs)]
    return PrefillRequest(token_ids, signals, anchors, page_keys)


def _get_key_prefix(scope: str) -> bytes:
    return compute_digest(scope).encode()


def _to_numpy(tensor: Tensor) -> FloatArray:
    return tensor.float().cpu().numpy()
