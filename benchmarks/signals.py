"""Time and peak memory of the signals, compared with a forward pass and the all-maps method.

python benchmarks/signals.py                  # the CPU profile
python benchmarks/signals.py --qwen-7b-shape  # random weights on CUDA; needs 16 GB of disk
"""

import argparse
import asyncio
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen2Config

from nlaudit.models.devices import resolve_device, select_dtype
from nlaudit.models.profile import DEFAULT_PROFILE, load_profile
from nlaudit.models.reader.engine import LocalReader
from nlaudit.models.reader.loading import load_config, load_model
from nlaudit.signals import SIGNALS

FORWARD_PASS, ALL_MAPS = "plain pass (transformers, SDPA)", "all 13, all maps"
READER_METHODS = {
    "to the block read": (),
    "every block (resid_jump)": ("resid_jump",),
    "injection pair": ("lookback_ratio", "sink_drain"),
    "all 13": SIGNALS,
}
ALL_MAPS_MAX_TOKENS = 2600  # The paper's maximum. At 8,192 tokens the maps need 34 GiB.
MESSAGE_TOKENS = 150


@torch.inference_mode()
def compute_reference_signals(model, block, ids, anchors, stats=None):
    """The paper's method, used as the test reference: eager attention, all maps and all logits.

    Returns the outputs of `block` and the 13 signals. `block` must not be the last block.
    """
    ids, anchors = (torch.tensor(x, device=model.device) for x in (ids, anchors))
    model.set_attn_implementation("eager")
    result = model(ids[None], output_attentions=True, output_hidden_states=True, use_cache=False)
    outputs = result.hidden_states[block + 1][0].float()
    signals = (
        _compute_logit_signals(result.logits[0], ids)
        | _compute_attention_signals(result.attentions, anchors)
        | _compute_residual_signals(outputs, stats)
        | {"resid_jump": result.hidden_states[-1][0].float().diff(dim=0).norm(dim=1)}
    )
    return outputs.cpu().numpy(), {
        name: np.r_[np.full(len(ids) - len(values), np.nan), values.cpu().numpy()]
        for name, values in signals.items()
    }


def _compute_entropy(probabilities):
    return -(probabilities * probabilities.clamp_min(1e-30).log()).sum(-1)


def _compute_logit_signals(logits, ids):
    log_probabilities = logits[:-1].float().log_softmax(-1)
    probabilities = log_probabilities.exp()
    entropy = -(probabilities * log_probabilities).sum(-1)
    return {
        "surprisal": -log_probabilities[torch.arange(len(log_probabilities)), ids[1:]],
        "entropy": entropy,
        "varentropy": (probabilities * (-log_probabilities - entropy[:, None]) ** 2).sum(-1),
        "temporal_kl": (probabilities[1:] * (log_probabilities[1:] - log_probabilities[:-1])).sum(
            -1
        ),
    }


def _compute_attention_signals(maps, anchors):
    keys = torch.arange(len(anchors), device=anchors.device)
    lookback_mask, sink_mask = keys < anchors[:, None], keys < anchors.clamp(max=4)[:, None]
    lookback_mass = total_mass = sink_mass = disagreement = 0
    for layer in maps:
        heads = layer[0].float()
        mean = heads.mean(0)
        lookback_mass += (mean * lookback_mask).sum(-1)
        total_mass += mean.sum(-1)
        sink_mass += (mean * sink_mask).sum(-1)
        disagreement += _compute_entropy(mean) - _compute_entropy(heads).mean(0)
    lookback, drain = lookback_mass / total_mass, -sink_mass / len(maps)
    z_drain, z_lookback = ((x - x.mean()) / (x.std() + 1e-12) for x in (drain, lookback))
    return {
        "lookback_ratio": lookback,
        "sink_drain": drain,
        "head_disagreement": disagreement,
        "w": z_drain - z_lookback,
    }


def _compute_residual_signals(outputs, stats):
    norms = outputs.norm(dim=1)
    magnitudes = outputs.abs().quantile(0.5, dim=0)
    median, dominant = norms.quantile(0.5), magnitudes > 10 * magnitudes.quantile(0.5)
    if stats:
        median, dominant = stats.median_norm, torch.zeros_like(dominant)
        dominant[list(stats.dominant_channels)] = True
    return {
        "norm_ratio": norms / median,
        "peak_ratio": outputs.abs().amax(1) / (norms**2 / outputs.shape[1]).sqrt(),
        "dominant_mass": (outputs[:, dominant] ** 2).sum(1) / norms**2,
        "resid_jump_nla": outputs[:, ~dominant].diff(dim=0).norm(dim=1),
    }


def _create_runner(method, profile, device):
    """Return a function of (ids, anchors) that runs `method` and waits for the device."""
    if method in READER_METHODS:
        reader = LocalReader(profile, str(device), 0, select_dtype(device), load_all_layers=True)
        return lambda ids, anchors: asyncio.run(
            reader.read_activations(
                ids, np.array([len(ids) - 1]), signals=READER_METHODS[method], anchors=anchors
            )
        )
    model = load_model(profile, device, select_dtype(device), load_all_layers=True)
    if method == ALL_MAPS:
        return partial(compute_reference_signals, model, profile.block)

    @torch.inference_mode()
    def run_forward_pass(ids, _):
        tokens = torch.tensor(ids, device=device)[None]
        return model.get_decoder()(tokens, use_cache=False).last_hidden_state[0, -1].cpu()

    return run_forward_pass


def measure_method(method, profile, device, token_count, repeats, clock):
    """Return the minimum time in seconds and the peak memory of the process in MiB."""
    run = _create_runner(method, profile, device)
    vocabulary_size = load_config(profile).get_text_config().vocab_size
    ids = np.random.default_rng(0).integers(vocabulary_size, size=token_count)
    anchors = np.arange(token_count) // MESSAGE_TOKENS * MESSAGE_TOKENS
    run(ids[:64], anchors[:64])
    durations_s = []
    for _ in range(repeats):
        start = clock()
        run(ids, anchors)
        durations_s.append(clock() - start)
    if device.type == "cuda":
        return min(durations_s), torch.cuda.max_memory_allocated(device) / 2**20
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return min(durations_s), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def write_random_qwen_7b(directory):
    config = Qwen2Config(
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        max_position_embeddings=32768,
    )
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)


def _run_in_subprocess(function, *args):
    """Call `function` in a new process, so that peak memory is measured separately."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def print_report(profile, device, lengths, repeats, clock):
    threads = torch.get_num_threads()
    print(f"{profile.name} on {device}, {select_dtype(device)}, CPU threads: {threads}\n")
    print("| Tokens | Method | Seconds | × plain | Peak MiB over plain |\n|--:|---|--:|--:|--:|")
    for token_count in lengths:
        results = {}
        for method in [
            FORWARD_PASS,
            *READER_METHODS,
            *[ALL_MAPS] * (token_count <= ALL_MAPS_MAX_TOKENS),
        ]:
            results[method] = _run_in_subprocess(
                measure_method, method, profile, device, token_count, repeats, clock
            )
            (seconds, mib), (plain_seconds, plain_mib) = results[method], results[FORWARD_PASS]
            cells = f"{seconds:.3f} | {seconds / plain_seconds:.2f} | {mib - plain_mib:+,.0f}"
            print(f"| {token_count:,} | {method} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--profile", default=DEFAULT_PROFILE)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--qwen-7b-shape", action="store_true")
    parser.add_argument("--tokens", type=int, nargs="+")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time, not wall time")
    args = parser.parse_args()
    profile, lengths = load_profile(args.profile), [2048, 8192]
    device = resolve_device("cuda" if args.qwen_7b_shape else args.device)
    clock = time.process_time if args.cpu_time else time.perf_counter
    with TemporaryDirectory() as directory:
        if args.qwen_7b_shape:
            _run_in_subprocess(write_random_qwen_7b, directory)
            shape = {
                "name": "Qwen2.5-7B's shape",
                "model": directory,
                "block": 20,
                "context": 32768,
            }
            profile = profile.model_copy(update=shape | {"activations": None})
            lengths.append(32768)
        print_report(profile, device, args.tokens or lengths, args.repeats, clock)


if __name__ == "__main__":
    main()
