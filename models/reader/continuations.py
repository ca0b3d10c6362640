"""Lists the tokens that a model considers as it continues a prompt."""

from collections.abc import Sequence

import torch

from nlaudit.arrays import IntArray
from nlaudit.models.devices import resolve_device, select_dtype
from nlaudit.models.hub import MODEL_LOADING_LOCK
from nlaudit.models.profile import Profile
from nlaudit.models.reader.loading import load_model

_STEP_COUNT, _CANDIDATES_PER_STEP = 10, 10


@torch.inference_mode()
def list_candidate_tokens(
    profile: Profile, device_name: str, prompts: Sequence[IntArray]
) -> list[list[int]]:
    """Return, for each of `prompts`, the likeliest token ids at each step of a greedy continuation.

    Loads every layer of `profile.model`, and reads the last `profile.context` tokens of a prompt.
    """
    device = resolve_device(device_name)
    with MODEL_LOADING_LOCK:
        model = load_model(profile, device, select_dtype(device), load_all_layers=True)
    candidate_lists = []
    for prompt in prompts:
        token_ids = torch.tensor(prompt[-profile.context :], device=device)[None]
        cache, candidates = None, []
        for _ in range(_STEP_COUNT):
            output = model(token_ids, cache=cache, use_cache=True, logits_to_keep=1)
            best_ids = output.logits[:, -1].topk(_CANDIDATES_PER_STEP).indices
            candidates += best_ids[0].tolist()
            cache, token_ids = output.cache, best_ids[:, :1]
        candidate_lists.append(candidates)
    return candidate_lists
