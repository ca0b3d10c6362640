"""Runs the reader, verbalizer and judge on vLLM as three full-size models of one architecture.

That gives the cost ratios of a released profile at a size that a CPU can run. The verbalizer's
output and the judge's verdicts are meaningless: only their cost is measured.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
import yaml

from nlaudit.models.hub import get_serve_arguments, load_tokenizer, require_file, split_revision
from nlaudit.models.profile import DEFAULT_PROFILE, DEFAULT_RULE, Profile, load_profile
from nlaudit.models.reader.export import export_reader
from nlaudit.models.verbalizer.export import export_verbalizer
from nlaudit.service.settings import Settings
from tests.support.checkpoints import MARKER
from tests.support.vllm_servers import run_vllm_servers

PROMPT_TOKENS, GENERATED_TOKENS = 110, 130
_PROMPT_SUFFIX = " <concept>{injection_char}</concept>\n\nPlease provide an explanation."


@contextmanager
def start_released_shape(vllm_python: str, dtype: str, directory: Path) -> Iterator[Settings]:
    """Start the three servers, with their files in `directory`, and yield matching settings."""
    profile, verbalizer_directory = load_profile(), directory / "verbalizer"
    write_verbalizer(profile, verbalizer_directory)
    length_limit = json.dumps({"max_new_tokens": GENERATED_TOKENS})
    commands = (
        export_reader(profile, directory),
        [
            *export_verbalizer(str(verbalizer_directory), verbalizer_directory),
            f"--override-generation-config={length_limit}",
        ],
        [*get_serve_arguments(profile.model), "--host=127.0.0.1", "--block-size=32"],
    )
    overrides = {"extends": DEFAULT_PROFILE, "verbalizer": str(verbalizer_directory)}
    overrides |= {"reconstructor": None, "rules": {"injection": DEFAULT_RULE.model_dump()}}
    profile_path = directory / "profile.json"
    profile_path.write_text(json.dumps(overrides))
    commands = tuple([*command, f"--dtype={dtype}"] for command in commands)
    with run_vllm_servers(vllm_python, *commands, python_path=str(directory)) as servers:
        reader, verbalizer, judge = servers
        # The judge always answers "no", as it nearly always does on real traffic.
        [no_id] = load_tokenizer(profile.model).encode("no").ids
        yield Settings(
            profile=str(profile_path),
            reader_url=reader.url,
            verbalizer_url=verbalizer.url,
            judge_url=f"{judge.url}/v1",
            judge_model=split_revision(profile.model)[0],
            judge_body={"logit_bias": {str(no_id): 100}, "max_tokens": 1, "logprobs": None},
        )
        generated_count = verbalizer.get_metric("generation_tokens_total")
        mean_length = generated_count / verbalizer.get_metric("request_success_total")
        print(f"\nThe verbalizer generated {mean_length:.0f} tokens per request, on average.")


def write_verbalizer(profile: Profile, directory: Path) -> None:
    """Write a verbalizer in the released format, with the architecture of `profile.model`.

    Its weights are random, so that each vector gets its own text and no verdict is a cache hit.
    """
    directory.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(require_file(profile.model, name), directory / name)
    config = transformers.AutoConfig.from_pretrained(
        directory, tie_word_embeddings=False, initializer_range=0.1
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # Only whole words can be generated: the output never ends early, and re-encodes one to one.
    is_word = [
        t.startswith("Ġ") and t[1:].isascii() and t[1:].isalpha()
        for t in tokenizer.convert_ids_to_tokens(range(config.vocab_size))
    ]
    model.lm_head.weight.data[~torch.tensor(is_word)] = 0
    model.save_pretrained(directory)

    def encode_prompt(template: str) -> list[int]:
        message = {"role": "user", "content": template.format(injection_char=MARKER)}
        return tokenizer.apply_chat_template([message], add_generation_prompt=True)["input_ids"]

    template = " the" * (PROMPT_TOKENS - len(encode_prompt(_PROMPT_SUFFIX))) + _PROMPT_SUFFIX
    prompt_ids = encode_prompt(template)
    marker_index = prompt_ids.index(tokenizer.convert_tokens_to_ids(MARKER))
    left_id, marker_id, right_id = prompt_ids[marker_index - 1 : marker_index + 2]
    metadata = {
        "kind": "nla_model",
        "role": "av",
        "d_model": config.hidden_size,
        "extraction": {"injection_scale": 150.0},
        "tokens": {
            "injection_char": MARKER,
            "injection_token_id": marker_id,
            "injection_left_neighbor_id": left_id,
            "injection_right_neighbor_id": right_id,
        },
        "prompt_templates": {"av": template},
    }
    (directory / "nla_meta.yaml").write_text(yaml.safe_dump(metadata))
