"""`nlaudit train`."""

from argparse import Namespace
from pathlib import Path

from nlaudit.service.cli.common import Subparsers, add_profile_argument, load_settings_from_args


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "train", help="train the heads, verbalizer and reconstructor of a SmolLM2 profile"
    )
    parser.add_argument("files", nargs="+", metavar="LABELLED", help="only the train split is used")
    parser.add_argument("--out", type=Path, required=True, help="output directory")
    parser.add_argument("--pool", type=Path, help="directory of public text to generate from")
    parser.add_argument(
        "--work", type=Path, default=Path("build/vectors"), help="cache directory for activations"
    )
    parser.add_argument(
        "--generated", type=int, default=10_000, help="transcripts to generate (default: 10000)"
    )
    parser.add_argument(
        "--steps", type=int, default=2000, help="training steps for the verbalizer (default: 2000)"
    )
    parser.add_argument(
        "--batch-size", type=int, default=32, help="explanations in one step (default: 32)"
    )
    add_profile_argument(parser)
    parser.set_defaults(run_command=run_command)


def run_command(args: Namespace) -> int:
    from nlaudit.dataset import read_examples
    from nlaudit.service.training.autoencoder import AutoencoderSchedule
    from nlaudit.service.training.profile import train_profile

    checks = train_profile(
        load_settings_from_args(args),
        args.engine_factory,
        list(read_examples(args.files, "train")),
        pool_directory=args.pool,
        generated_count=args.generated,
        schedule=AutoencoderSchedule(args.steps, args.batch_size),
        work_directory=args.work,
        output_directory=args.out,
    )
    for stage, figures in checks.items():
        for name, value in figures.items():
            print(f"{stage} {name}: {value:.3f}")
    return 0
