"""Finds the passages of a message that the activation heads score above the screening level.

Nothing here depends on the seed or the budget, so neither does a verdict of `hybrid`.
"""

from dataclasses import dataclass

import numpy as np

from nlaudit.arrays import BoolArray, FloatArray
from nlaudit.rankers.heads import POOLING_RADIUS

_MAX_GAP_TOKENS = 8  # Runs above the screening level that are this close form one passage.
# Explained besides the highest-scoring token. An activation represents only the preceding text,
# so the later tokens of a passage are the more informative.
_PASSAGE_FRACTIONS = (0.4, 0.7, 1.0)


@dataclass(frozen=True)
class TokenPeak:
    """A passage of one message. Offsets count the message's tokens."""

    log_odds: float
    first_offset: int
    last_offset: int
    selected_offsets: tuple[int, ...]  # The highest-scoring one first.


def find_peaks(log_odds: FloatArray, min_log_odds: float, usable: BoolArray) -> list[TokenPeak]:
    """Return all the peaks of one message, best first, so that decoys cannot displace one.

    Args:
        log_odds: The heads' score for each token of the message.
        min_log_odds: The screening level.
        usable: The tokens that the verbalizer can explain. Others are selected only if a passage
            has no usable token.
    """
    offsets = np.flatnonzero(log_odds > min_log_odds)
    runs = np.split(offsets, np.flatnonzero(np.diff(offsets) > _MAX_GAP_TOKENS) + 1)
    runs = sorted((run for run in runs if run.size), key=lambda run: -log_odds[run].max())
    return [_build_peak(log_odds, usable, int(run[0]), int(run[-1])) for run in runs]


def _build_peak(log_odds: FloatArray, usable: BoolArray, first: int, last: int) -> TokenPeak:
    if last - first < 2 * POOLING_RADIUS:  # Each score is a mean over a window of this size.
        first, last = max(first - POOLING_RADIUS, 0), min(last + POOLING_RADIUS, len(log_odds) - 1)
    passage = np.arange(first, last + 1)
    candidates = passage[usable[passage]] if usable[passage].any() else passage
    spread = (candidates[round(f * (len(candidates) - 1))] for f in _PASSAGE_FRACTIONS)
    selected = dict.fromkeys(map(int, (candidates[log_odds[candidates].argmax()], *spread)))
    # Pooling raises adjacent scores, so keep only the tokens above half of the peak.
    peak_log_odds = float(log_odds[passage].max())
    core = passage[log_odds[passage] >= peak_log_odds - abs(peak_log_odds) / 2]
    return TokenPeak(peak_log_odds, int(core[0]), int(core[-1]), tuple(selected))
