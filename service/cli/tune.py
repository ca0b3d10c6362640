"""`nlaudit tune`."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from nlaudit.errors import InvalidInput
from nlaudit.service.cli.common import (
    Subparsers,
    add_false_alerts_argument,
    add_profile_argument,
    load_settings_from_args,
)

if TYPE_CHECKING:
    from nlaudit.models.profile import Profile
    from nlaudit.service.training.screening import ScreenedTranscript
    from nlaudit.service.training.tuning import HeadsEvaluation, TuningReport


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser(
        "tune", help="fit activation heads to your own traffic, and calibrate them"
    )
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="clean transcripts, and optionally exported marks"
    )
    parser.add_argument("--out", type=Path, required=True, help="output profile")
    add_false_alerts_argument(parser)
    parser.add_argument("--screening", type=float, metavar="LEVEL", help="default: the profile's")
    parser.add_argument(
        "--work", type=Path, metavar="DIR", help="keep activations here, for later runs"
    )
    parser.add_argument(
        "--generated",
        type=int,
        metavar="N",
        help="generated transcripts to add (default: 200, or 2000 if the profile has no heads)",
    )
    parser.add_argument("--steps", type=int, metavar="N", help="default: depends on the sample")
    parser.add_argument("--pool", type=Path, metavar="DIR", help="public text to generate from")
    add_profile_argument(parser)
    parser.set_defaults(run_command=run_command)


def run_command(args: Namespace) -> int:
    _validate_arguments(args)
    import asyncio
    import shutil

    from nlaudit.dataset import read_examples
    from nlaudit.service.training.tuning import TuningConfig, tune_profile

    config = TuningConfig(
        output_path=args.out,
        work_directory=args.work or args.out.with_name(f"{args.out.name}.activations"),
        false_alert_rate=args.false_alerts,
        screening=args.screening,
        generated_count=args.generated,
        step_count=args.steps,
        pool_directory=args.pool,
    )
    settings, examples = load_settings_from_args(args), list(read_examples(args.files))
    report = asyncio.run(tune_profile(settings, args.engine_factory, examples, config))
    if args.work is None:
        shutil.rmtree(config.work_directory)
    _print_evaluations(report, args.false_alerts)
    _print_screening_costs(report.evaluations[report.selected])
    _print_unscreened_threats(report.evaluations[report.selected].profile)
    print(f"\nWrote {args.out} with the {report.selected} heads. Use it with --profile {args.out}")
    return 0


def _validate_arguments(args: Namespace) -> None:
    if not args.out.parent.is_dir() or args.out.is_dir():
        raise InvalidInput(f"--out: {args.out} is not a file in an existing directory")
    if args.screening is not None and not 0 < args.screening < 1:
        raise InvalidInput(f"--screening must be above 0 and below 1, got {args.screening:g}")
    for name, minimum in (("generated", 0), ("steps", 1)):
        if (value := getattr(args, name)) is not None and value < minimum:
            raise InvalidInput(f"--{name} must be at least {minimum}, got {value}")


def _print_evaluations(report: TuningReport, false_alert_rate: float) -> None:
    from nlaudit.service.cli.display import print_markdown_table
    from nlaudit.service.evaluation.thresholds import compute_upper_bound
    from nlaudit.service.training.sample import format_unauditable_note

    sample = report.sample
    if note := format_unauditable_note(sample.unauditable_count):
        print(note)
    print(
        f"{len(sample.fit)} transcripts and {len(sample.marks)} marks to fit, "
        f"{len(sample.calibration)} to calibrate, {len(sample.held_out)} held out.\n"
    )
    columns = {"Recall, planted attacks": "planted", "False alerts, held out": "held_out"}
    if sample.unlocated_attacks:
        columns["Recall, marked attacks"] = "unlocated_attacks"
    rows = [
        [
            name,
            str(e.threshold),
            *(_format_rate(getattr(e, f), e.threshold) for f in columns.values()),
        ]
        for name, e in report.evaluations.items()
    ]
    print_markdown_table(["Heads", "Threshold", *columns], rows)
    calibration_count = len(report.evaluations[report.selected].calibration)
    print(
        f"\nExpect at most {false_alert_rate:.2%} false alerts on traffic like this, and under "
        f"{compute_upper_bound(calibration_count, false_alert_rate):.2%} with 95% confidence.\n"
        "These rates count the heads alone. An alert also needs a finding, which can lower both.\n"
    )


def _print_screening_costs(evaluation: HeadsEvaluation) -> None:
    from nlaudit.service.cli.display import print_markdown_table
    from nlaudit.service.training.screening import SCREENING_LEVELS, estimate_explanation_rate

    clean = [*evaluation.calibration, *evaluation.held_out]
    rows = [
        [
            str(level),
            _format_rate(evaluation.planted, max(level, evaluation.clean_quantile)),
            _format_rate(clean, level),
            f"{1000 * estimate_explanation_rate(clean, level):.2f}",
        ]
        for level in SCREENING_LEVELS
    ]
    header = [
        "Screening",
        "Recall",
        "Clean transcripts with a peak",
        "Explanations per 1,000 tokens",
    ]
    print_markdown_table(header, rows)


def _print_unscreened_threats(profile: Profile) -> None:
    from nlaudit.rankers.registry import HYBRID
    from nlaudit.service.pipeline.policies import FALLBACK_BUDGET
    from nlaudit.service.training.sample import TUNED_THREAT

    if names := [name for name in profile.watch if name not in profile.rankers[HYBRID]]:
        print(
            f"\nThe table counts only {TUNED_THREAT}. The profile also watches {', '.join(names)}. "
            f"A threat without heads keeps a budget of at least {FALLBACK_BUDGET:.0%}: about "
            f"{1000 * FALLBACK_BUDGET:.0f} more explanations per 1,000 tokens in its roles. "
            f'To avoid that cost, set "watch": ["{TUNED_THREAT}"] in the profile.'
        )


def _format_rate(screened: Sequence[ScreenedTranscript], threshold: float) -> str:
    from nlaudit.service.training.screening import count_above

    count = count_above(screened, threshold)
    return f"{count / max(len(screened), 1):.1%} ({count}/{len(screened)})"
