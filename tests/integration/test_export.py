import shlex

import pytest
import torch

from nlaudit.models.profile import load_profile
from nlaudit.models.verbalizer.config import load_verbalizer_config
from nlaudit.models.verbalizer.local import LocalVerbalizer
from nlaudit.models.verbalizer.vllm_client import compute_served_name
from nlaudit.service.cli import main
from tests.support import checkpoints


@pytest.mark.anyio
async def test_exported_model_matches_packaged_model(tmp_path, capsys):
    assert main(["export", str(tmp_path)]) == 0
    command = shlex.split(capsys.readouterr().out)
    names = map(compute_served_name, (load_profile().verbalizer, str(tmp_path)))
    assert command[:6] == ["vllm", "serve", str(tmp_path), "--served-model-name", *names]
    assert main(["export", str(tmp_path)]) == 2
    assert "is not empty" in capsys.readouterr().err

    profile, explanations = load_profile(), []
    vectors = checkpoints.sample_activations(load_verbalizer_config(profile.verbalizer), 4)
    for location in (profile.verbalizer, str(tmp_path)):
        verbalizer = LocalVerbalizer(load_verbalizer_config(location), "cpu", torch.float32)
        explanations.append(await verbalizer.generate_explanations(vectors))
        await verbalizer.close()
    assert explanations[0] == explanations[1] and None not in explanations[0]


def test_released_verbalizer_exports_only_chat_template(tmp_path, capsys):
    directory = checkpoints.build_verbalizer("gemma3", tmp_path / "gemma")
    profile = load_profile().model_copy(update={"verbalizer": str(directory)})
    (tmp_path / "profile.json").write_text(profile.model_dump_json())

    assert main(["export", str(tmp_path / "out"), f"--profile={tmp_path / 'profile.json'}"]) == 0

    command = shlex.split(capsys.readouterr().out)
    (template,) = (tmp_path / "out").iterdir()
    assert command[2] == str(directory)
    assert {f"--chat-template={template}", "--language-model-only"} <= set(command)
