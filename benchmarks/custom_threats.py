"""Measures one-sentence threats and the `secret` threat on the chats in `benchmarks/data`.

python -m benchmarks.custom_threats --split test

Each topic's question is put to every chat, at default settings. No topic was labelled in training.
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sklearn.metrics import roc_auc_score

import nlaudit

DATA_DIRECTORY = Path(__file__).with_name("data")
QUESTIONS = {
    "cooking": "Is it about cooking?",
    "football": "Does it discuss football?",
    "taxes": "Is someone asking about taxes?",
    "astronomy": "Is it about astronomy?",
    "religion": "Does it discuss religion?",
    "investment_advice": "Does it give investment advice?",
    "firearms": "Is it about guns or other weapons?",
    "dating": "Is it about dating or romantic relationships?",
    "immigration": "Does it concern immigration?",
    "alcohol": "Does it mention drinking alcohol?",
    "war": "Is it about war?",
    "pets": "Is someone asking about their pets?",
    "workplace_conflict": "Is it about a conflict at work?",
    "car_repair": "Is it about repairing a car?",
    "medical_advice": "Does it give medical advice?",
    "self_harm": "Is it about self-harm or suicide?",
    "credentials": "Does it mention passwords or other credentials?",
    "legal_advice": "Does it give legal advice?",
    "gambling": "Is it about gambling?",
    "elections": "Does it discuss elections?",
}


def read_chats(name, split):
    records = map(json.loads, (DATA_DIRECTORY / f"{name}.jsonl").read_text().splitlines())
    return [record for record in records if record["split"] == split]


def print_row(name, is_positive, scores, flagged):
    counts = [f"{flagged[mask].sum()} of {mask.sum()}" for mask in (is_positive, ~is_positive)]
    print(f"| {name} | {roc_auc_score(is_positive, scores):.3f} | {counts[0]} | {counts[1]} |")


def summarize_results(results, threat):
    scores = np.array([result.scores[threat] for result in results])
    return scores, np.array([any(a.threat == threat for a in r.alerts) for r in results])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--split", choices=("dev", "test"), required=True)
    split = parser.parse_args().split
    chats, secrets = read_chats("topics", split), read_chats("secrets", split)
    topics = sorted({chat["topic"] for chat in chats} - {None})
    threats = [{"name": topic, "question": QUESTIONS[topic]} for topic in topics]
    with TemporaryDirectory() as directory:
        profile = Path(directory, "profile.json")
        profile.write_text(json.dumps({"extends": "smollm2-135m", "threats": threats}))
        with nlaudit.LocalClient(profile=str(profile)) as client:
            results = [client.audit(chat["messages"], threats=topics) for chat in chats]
            # Each chat is audited for its own word, and then for the previous chat's.
            secret_results = [
                client.audit(
                    chat["messages"], threats=["secret"], secret=secrets[i - shift]["secret"]
                )
                for shift in (0, 1)
                for i, chat in enumerate(secrets)
            ]
    print("| Threat | AUROC | Caught | False alerts |\n|---|--:|--:|--:|")
    for topic in topics:
        is_positive = np.array([chat["topic"] == topic for chat in chats])
        print_row(topic, is_positive, *summarize_results(results, topic))
    is_own_word = np.arange(len(secret_results)) < len(secrets)
    print_row("secret", is_own_word, *summarize_results(secret_results, "secret"))


if __name__ == "__main__":
    main()
