"""Profiles: the audited model, its verbalizer and judge, ranker weights and alert thresholds."""

import hashlib
import json
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from nlaudit.errors import InvalidInput, SetupError, format_validation_errors
from nlaudit.hashing import compute_digest
from nlaudit.models.hub import resolve_revision, split_revision
from nlaudit.models.merge_patch import apply_merge_patch, compute_merge_patch
from nlaudit.threats import BUILT_IN_THREATS, Threat

DEFAULT_PROFILE = "smollm2-135m"
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_PROFILES_DIRECTORY = Path(__file__).parent / "profiles"
# Sampling each checkpoint file distinguishes fine-tunes without reading gigabytes at startup.
_SAMPLES_PER_FILE = 16
_SAMPLE_BYTES = 1 << 20
_LENGTH_PENALTY_SCALE_TOKENS = 256  # The penalty is small below this token index.
# A finding and its neighbors on one side satisfy `DEFAULT_RULE` at any token index.
_FOLLOW_UP_RADIUS = 4
_OBJECT_ADAPTER = TypeAdapter(dict[str, Any])


def _resolve_location(location: str, info: ValidationInfo) -> str:
    if location.startswith("nlaudit:"):
        return str(_PACKAGE_DIRECTORY / location.removeprefix("nlaudit:"))
    if location.startswith(".") and info.context:
        return str((info.context["directory"] / location).resolve())
    return location


# A Hugging Face id with an optional `@revision`, an absolute path, `./path` relative to the profile
# file, or `nlaudit:path` relative to this package.
Location = Annotated[str, AfterValidator(_resolve_location)]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class JudgeSpec(_FrozenModel):
    kind: Literal["local", "endpoint"]
    model: Location
    """The model to run in process, or the model name at `NLAUDIT_JUDGE_URL`."""
    reference: Location | None = None
    """Statistics of ordinary explanations. If set, the local `model` is an embedding model."""

    def compute_identity(self) -> str:
        """Return a digest of a local judge's model and reference file."""
        try:
            reference = Path(self.reference).read_bytes().hex() if self.reference else ""
        except OSError as error:
            raise SetupError(
                f"cannot read judge.reference {self.reference}: {error.strerror}"
            ) from None
        return compute_digest(compute_checkpoint_id(self.model), reference)


class Rule(_FrozenModel):
    """Parameters that aggregate verdicts into a score, in `service/pipeline/scoring.py`.

    Field names and values are inputs to calibration fingerprints.
    """

    hit: float = Field(gt=0)
    """Upper bound on the log-odds that one verdict contributes."""
    miss: float = Field(le=0)
    """Lower bound on the log-odds that one verdict contributes."""
    window: int = Field(ge=1)
    """Maximum number of consecutive positions of one message whose log-odds are summed."""
    length_penalty: float = Field(ge=0)
    """Log-odds subtracted per factor of e in the number of preceding tokens."""
    threshold: float = Field(gt=0, lt=1)
    """Alert threshold used when no calibration matches."""
    screening: float = Field(default=0.5, gt=0, lt=1)
    """For `hybrid`: the activation heads' probability above which a passage is explained."""

    @property
    def min_finding_count(self) -> int:
        """The fewest findings that exceed `threshold`, before the length penalty."""
        return max(math.floor(self._required_log_odds / self.hit), 0) + 1

    @property
    def follow_up_radius(self) -> int:
        """How many tokens on each side of a finding are explained as follow-ups."""
        return min(self.window // 2, max(_FOLLOW_UP_RADIUS, self.min_finding_count))

    @property
    def _required_log_odds(self) -> float:
        return math.log(self.threshold / (1 - self.threshold))

    def compute_length_penalty(self, token_index: Any) -> Any:
        """Return the log-odds to subtract at `token_index`, an integer or an array of them."""
        return self.length_penalty * np.log1p(token_index / _LENGTH_PENALTY_SCALE_TOKENS)

    @model_validator(mode="after")
    def _check_threshold_is_reachable(self) -> Self:
        required_log_odds = self._required_log_odds
        if self.window * self.hit <= required_log_odds:
            raise ValueError(
                f"threshold={self.threshold} is unreachable with window={self.window} and "
                f"hit={self.hit}: window * hit must exceed {required_log_odds:.3f}"
            )
        return self


# In the paper, at least 22% of injected tokens and at most 1.7% of clean tokens are on task, so
# hit = ln(.22 / .017) and miss = ln(.78 / .983). With length_penalty=1, an alert requires three
# nearby hits in a short transcript and five at 100,000 tokens.
DEFAULT_RULE = Rule(hit=2.56, miss=-0.23, window=12, length_penalty=1.0, threshold=0.997)


class Calibration(_FrozenModel):
    threat: str
    ranker: str
    budget: float
    threshold: float = Field(ge=0, le=1)
    false_alerts: float
    transcripts: int
    fingerprint: str
    """Digest of all other inputs to the scores. The calibration applies only while it matches."""


class ActivationStats(_FrozenModel):
    """Activation statistics at the profile's block. If absent, they are computed per transcript."""

    median_norm: float = Field(gt=0)
    dominant_channels: tuple[int, ...]


class Profile(_FrozenModel):
    extends: str | None = None
    """A built-in profile. The file is then a JSON Merge Patch (RFC 7396) of that profile."""
    name: str
    model: Location
    adapter: Location | None = None
    """A LoRA adapter, merged into the model at load time."""
    block: int = Field(ge=0)
    """Zero-based index of the decoder block whose raw output is extracted."""
    context: int = Field(ge=16)
    """Window length in tokens. Longer transcripts are split into overlapping windows."""
    int8: bool = False
    """Lets the in-process reader use 8-bit matrix products on a CPU that lacks bfloat16."""
    verbalizer: Location
    reconstructor: Location | None = None
    """If set, alert evidence and on-demand explanations get a `fidelity`."""
    judge: JudgeSpec
    ranker: str = "structure"
    """The default ranker. `NLAUDIT_RANKER` and a request's `ranker` override it."""
    rankers: dict[str, dict[str, Location]]
    """Weights files by ranker, then by threat; `*` matches any other threat."""
    activations: ActivationStats | None = None
    watch: tuple[str, ...] = Field(min_length=1)
    """Default threats for requests that specify none."""
    validated: tuple[str, ...] = ()
    """Threats whose detection has been measured with this profile."""
    threats: tuple[Threat, ...] = ()
    """Custom threats, in addition to the built-in ones."""
    rules: dict[str, Rule] = {}
    """Rules by threat; `*` matches any other threat. The fallback is `DEFAULT_RULE`."""
    calibrations: tuple[Calibration, ...] = ()

    def find_threat(self, name: str) -> Threat | None:
        """Return the custom or built-in threat called `name`, or None."""
        return next((t for t in (*self.threats, *BUILT_IN_THREATS) if t.name == name), None)

    def get_threat(self, name: str, extra_threats: Sequence[Threat] = ()) -> Threat:
        """Return the threat called `name`, from this profile or else from `extra_threats`.

        Raises `InvalidInput` if there is none.
        """
        threats_by_name = {t.name: t for t in (*extra_threats, *BUILT_IN_THREATS, *self.threats)}
        if name not in threats_by_name:
            # `name` is omitted because it comes from a request and may contain a secret word.
            choices = ", ".join(threats_by_name)
            raise InvalidInput(f"unknown threat; choose from {choices}", "/threats")
        return threats_by_name[name]

    def get_rule(self, threat_name: str) -> Rule:
        """Return the rule for `threat_name`, falling back to `*` and then to `DEFAULT_RULE`."""
        return self.rules.get(threat_name) or self.rules.get("*") or DEFAULT_RULE

    @cached_property
    def fingerprint(self) -> str:
        """Digest of every setting that determines the explanation of a given token."""
        locations = filter(None, (self.model, self.adapter, self.verbalizer))
        checkpoint_ids = map(compute_checkpoint_id, locations)
        return compute_digest(*checkpoint_ids, str(self.block), str(self.context))


def compute_checkpoint_id(location: str) -> str:
    """Return a Hub id with its commit, or a path-independent digest of a directory's files."""
    if commit := resolve_revision(location):
        return f"{split_revision(location)[0]}@{commit}"
    directory = Path(location)
    hasher = hashlib.sha256()
    for path in sorted(directory.glob("*")):
        if path.is_file() and path.suffix != ".md":
            size_bytes = path.stat().st_size
            stride_bytes = max(size_bytes // _SAMPLES_PER_FILE, _SAMPLE_BYTES)
            with path.open("rb") as file:
                for offset in range(0, size_bytes, stride_bytes):
                    file.seek(offset)
                    hasher.update(file.read(_SAMPLE_BYTES))
    return hasher.hexdigest()


def list_built_in_profiles() -> list[str]:
    """Return the sorted names of the packaged profiles."""
    return sorted(path.stem for path in _PROFILES_DIRECTORY.glob("*.json"))


def get_profile_path(name: str) -> Path:
    """Return the file of the built-in profile `name`; any other name is treated as a path."""
    return _PROFILES_DIRECTORY / f"{name}.json" if name in list_built_in_profiles() else Path(name)


def load_profile(name: str = DEFAULT_PROFILE) -> Profile:
    """Return the profile for `name`, a built-in name or the path of a JSON file.

    Raises `SetupError` if the file is missing or invalid.
    """
    path = get_profile_path(name)
    if not path.is_file():
        choices = ", ".join(list_built_in_profiles())
        raise SetupError(f"profile {name!r} is neither a file nor one of: {choices}")
    try:
        fields = _OBJECT_ADAPTER.validate_json(path.read_text("utf-8-sig", errors="replace"))
        if (base_name := fields.get("extends")) is not None:
            fields = apply_merge_patch(_read_base_fields(base_name, name), fields)
        return Profile.model_validate(fields, context={"directory": path.parent})
    except ValidationError as error:
        raise SetupError(f"profile {name}: {format_validation_errors(error.errors())}") from None


def load_extensible_profile(name: str) -> Profile:
    """Like `load_profile`, but `save_profile` writes a built-in profile as an extension of it."""
    profile = load_profile(name)
    is_built_in = name in list_built_in_profiles()
    return profile.model_copy(update={"extends": name}) if is_built_in else profile


def save_profile(profile: Profile, path: Path) -> None:
    """Write `profile` to `path` as JSON, with packaged files as portable `nlaudit:` locations.

    If `profile.extends` is set, only the differences from that profile are written.
    """
    fields = profile.model_dump(mode="json", exclude_defaults=True)
    if profile.extends:
        base_fields = load_profile(profile.extends).model_dump(mode="json", exclude_defaults=True)
        fields = compute_merge_patch(base_fields, fields)
    text = json.dumps(fields, indent=2, ensure_ascii=False)
    package_prefix = json.dumps(f"{_PACKAGE_DIRECTORY}/", ensure_ascii=False).removesuffix('"')
    path.write_text(text.replace(package_prefix, '"nlaudit:') + "\n", encoding="utf-8")


def _read_base_fields(base_name: object, profile_name: str) -> dict[str, Any]:
    if base_name not in (choices := list_built_in_profiles()):
        raise SetupError(
            f"profile {profile_name}: extends={base_name!r} is not one of: {', '.join(choices)}"
        )
    return _OBJECT_ADAPTER.validate_json(get_profile_path(str(base_name)).read_bytes())
