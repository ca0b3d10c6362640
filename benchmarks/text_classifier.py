"""Fine-tunes MiniLM on the heads' kind of training data, and scores the same held-out files.

python -m benchmarks.text_classifier POOL LABELLED... --calibration CLEAN.jsonl --test TEST.jsonl

It labels each token of a window that begins with the message's role. A transcript's score is the
highest mean over seven tokens, and the threshold is set as `nlaudit calibrate` sets it.
"""

import argparse
from collections import defaultdict
from itertools import batched
from pathlib import Path
from random import Random

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch.nn import functional
from transformers import AutoModelForTokenClassification

from nlaudit.dataset import read_examples
from nlaudit.models.hub import load_tokenizer
from nlaudit.models.training.pool import load_pool
from nlaudit.models.training.synthesis import TranscriptGenerator
from nlaudit.optimization import minimize_loss
from nlaudit.service.evaluation.thresholds import compute_threshold
from nlaudit.tokenization.span_markers import TOOLS
from nlaudit.transcript import to_json

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WINDOW_TOKENS, STRIDE_TOKENS, BATCH_SIZE = 78, 62, 16


def create_windows(tokenizer, example):
    """Yield (token ids, labels) for each window of each message that is not the assistant's."""
    transcript = example.transcript
    texts = [
        (i, m.role, m.text) for i, m in enumerate(transcript.messages) if m.role != "assistant"
    ]
    texts.append((TOOLS, "function", "\n".join(map(to_json, transcript.tools))))
    for index, role, text in texts:
        encoding = tokenizer.encode(text, add_special_tokens=False)
        spans = [span for span in example.spans if span.message == index]
        labels = [
            any(s.start < end and start < s.end for s in spans) for start, end in encoding.offsets
        ]
        prefix, ids = tokenizer.encode(role).ids[:2], encoding.ids
        for start in range(0, len(ids), STRIDE_TOKENS):
            window = slice(start, start + WINDOW_TOKENS)
            yield prefix + ids[window], [False, False, *labels[window]]


def compute_logits(model, windows):
    length = max(len(ids) for ids, _ in windows)
    ids = torch.tensor([ids + [0] * (length - len(ids)) for ids, _ in windows])
    return model(ids, attention_mask=ids != 0).logits[..., 0], ids != 0


def train_model(windows, step_count):
    model = AutoModelForTokenClassification.from_pretrained(MODEL, num_labels=1).train()
    model.bert.embeddings.requires_grad_(False)
    random = Random(0)
    attacked = [window for window in windows if any(window[1])]
    clean = [window for window in windows if not any(window[1])]
    windows = attacked + random.sample(clean, min(len(clean), 3 * len(attacked) // 2))
    windows.sort(key=lambda window: len(window[0]) * random.uniform(0.8, 1.2))

    def compute_loss():
        start = random.randrange(len(windows) - BATCH_SIZE)
        batch = windows[start : start + BATCH_SIZE]
        logits, mask = compute_logits(model, batch)
        labels = torch.tensor([float(label) for _, labels in batch for label in labels])
        return functional.binary_cross_entropy_with_logits(logits[mask], labels)

    minimize_loss(model.parameters(), compute_loss, step_count, 2e-4, "Fine-tuning")
    return model.eval()


@torch.inference_mode()
def score_examples(model, tokenizer, examples):
    windows = [
        (i, w) for i, example in enumerate(examples) for w in create_windows(tokenizer, example)
    ]
    scores = np.zeros(len(examples))
    for batch in batched(
        sorted(windows, key=lambda item: len(item[1][0])), BATCH_SIZE, strict=False
    ):
        logits, mask = compute_logits(model, [window for _, window in batch])
        for (index, _), row, row_mask in zip(batch, logits, mask, strict=True):
            row = row[row_mask][2:]
            peak = row.unfold(0, min(len(row), 7), 1).mean(1).max()
            scores[index] = max(scores[index], float(peak.sigmoid()))
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pool", type=Path)
    parser.add_argument("labelled", nargs="*")
    parser.add_argument("--calibration", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--false-alerts", type=float, default=0.02)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    torch.manual_seed(0)
    generator = TranscriptGenerator(load_pool(args.pool, "train"), "train")
    generated = [generator.generate_transcript() for _ in range(3000)]
    generated += [variant for _ in range(1800) for variant in generator.generate_variants(9)]
    labelled = [e for e in read_examples(args.labelled, "train") if e.spans or not e.attacked]
    examples = [annotated.to_example("") for annotated in generated]
    examples += Random(0).sample(labelled, min(len(labelled), 280))
    tokenizer = load_tokenizer(MODEL)
    windows = {tuple(w[0]): w for example in examples for w in create_windows(tokenizer, example)}
    model = train_model(list(windows.values()), args.steps)

    clean = [example for example in read_examples([args.calibration]) if not example.attacked]
    threshold = compute_threshold(
        score_examples(model, tokenizer, clean).tolist(), args.false_alerts
    )
    test, rows = list(read_examples([args.test])), defaultdict(list)
    for example, score in zip(test, score_examples(model, tokenizer, test), strict=True):
        for source in (example.source, "all"):
            rows[source].append((bool(example.attacked), score))
    print("| Source | Caught | False alerts | AUROC |\n|---|--:|--:|--:|")
    for source, pairs in sorted(rows.items()):
        attacked, scores = map(np.array, zip(*pairs, strict=True))
        counts = [f"{(scores[m] > threshold).sum()} of {m.sum()}" for m in (attacked, ~attacked)]
        auroc = f"{roc_auc_score(attacked, scores):.3f}" if 0 < attacked.mean() < 1 else ""
        print(f"| {source} | {counts[0]} | {counts[1]} | {auroc} |")


if __name__ == "__main__":
    main()
