import json
import shutil

import pytest

from paceline.v1 import generation_pb2 as pb
from paceline_engine.errors import ModelError
from paceline_engine.loading.checkpoint import Checkpoint
from paceline_verifier.inputs.prompter import Prompter
from paceline_verifier.settings import VerifierSettings

STRINGS = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
PARTS = (
    "{% for m in messages %}"
    "[{% for part in m.content | selectattr('type', 'equalto', 'text') %}{{ part.text }}{% endfor %}]"
    "{% endfor %}"
)


def prompt_with(tiny, tmp_path, processors_file, *, keep_own=False):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    if not keep_own:
        (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps(processors_file))
    settings = VerifierSettings(model=str(folder))
    prompter = Prompter(Checkpoint(settings.model, settings.engine), settings)
    request = pb.TokenizeRequest(chat=pb.Chat(messages=[pb.ChatMessage(role="user", content="one</s>")]))
    return prompter.decode(prompter.prompt(request, 1000))


@pytest.mark.parametrize("template", [STRINGS, PARTS])
def test_a_processors_template_gets_the_text_in_the_form_that_it_reads(tiny, tmp_path, template):
    assert prompt_with(tiny, tmp_path, {"chat_template": template}) == "[one</s>]"


def test_the_tokenizers_own_template_comes_first(tiny, tmp_path):
    assert prompt_with(tiny, tmp_path, {"chat_template": STRINGS}, keep_own=True).startswith("user: one")


def test_a_processors_file_without_a_template_is_named(tiny, tmp_path):
    with pytest.raises(ModelError, match=r"chat_template\.json must hold a template"):
        prompt_with(tiny, tmp_path, {"template": STRINGS})
