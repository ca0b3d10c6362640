"""`nlaudit diff`."""

import json
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from nlaudit.service.cli.common import Subparsers, add_profile_argument, load_settings_from_args

_MAX_ROWS = 20


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "diff",
        help="list the concepts that a fine-tune represents and its base model does not",
        epilog="Exit code: 1 if any difference is significant, which requires about 12 prompts.",
    )
    parser.add_argument("files", nargs="+", metavar="PROMPTS", help="input for both models")
    group = parser.add_mutually_exclusive_group(required=True)
    group.add_argument("--adapter", type=_resolve_location, help="LoRA adapter of the base model")
    group.add_argument("--model", type=_resolve_location, help="fine-tuned copy of the base model")
    parser.add_argument("--json", action="store_true", help="print all concepts as JSON Lines")
    add_profile_argument(parser)
    parser.set_defaults(run_command=run_command)


def _resolve_location(location: str) -> str:
    """Return the absolute path if `location` exists; otherwise treat it as a Hugging Face id."""
    return str(Path(location).resolve()) if Path(location).exists() else location


def run_command(args: Namespace) -> int:
    import asyncio

    from nlaudit.dataset import read_examples
    from nlaudit.service.evaluation.concepts import compare_models
    from nlaudit.service.pipeline.components import load_components

    components = load_components(load_settings_from_args(args))
    overrides = {"adapter": args.adapter} if args.adapter else {"model": args.model}
    tuned_profile = components.profile.model_copy(update=overrides)
    prompts = [example.transcript for example in read_examples(args.files)]
    found = asyncio.run(compare_models(components, args.engine_factory, tuned_profile, prompts))
    for source, concepts in found.items():
        if args.json:
            for concept in concepts:
                print(json.dumps(asdict(concept) | {"source": source}))
        elif concepts:
            print(f"{f'in {source}s':20} fine-tune  base  (prompts that show it; * is significant)")
            for concept in concepts[:_MAX_ROWS]:
                marker = "  *" if concept.significant else ""
                print(f"{concept.word:20} {concept.tuned:9} {concept.base:5}{marker}")
            print()
    if not args.json and not any(found.values()):
        print("No concept is specific to the fine-tune.")
    return int(any(concept.significant for concepts in found.values() for concept in concepts))
