"""The export's Modelfile gives Ollama the prompt that the model was trained on."""

import pytest
import tokenizers

from gpuready.model.tokenizer import Tokenizer
from gpuready.training.export_ollama import modelfile
from standins.project import CHATML, SPECIAL

DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}Be \"\"\"{{ '{{' }}kind.\n{% endif %}"
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
NUMBERED = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}")
EXPECTED = r'''FROM ./model-q8_0.gguf
TEMPLATE """{{- $last := "" }}
{{- if .System }}{{ "<|im_start|>system\n" }}{{ .System }}{{ "<|im_end|>\n<|im_start|>user\n" }}
{{- else }}{{ "<|im_start|>user\n" }}{{ end }}
{{- range .Messages }}
{{- if eq .Role "user" }}{{ if $last }}{{ "<|im_end|>\n<|im_start|>user\n" }}{{ end }}
{{- .Content }}{{ $last = .Role }}
{{- else if eq .Role "assistant" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}
{{- .Content }}{{ $last = .Role }}
{{- end }}
{{- end }}
{{- if eq $last "user" }}{{ "<|im_end|>\n<|im_start|>assistant\n" }}{{ end }}"""
PARAMETER stop "<|im_end|>"
PARAMETER repeat_penalty 1
'''


def written(project, template):
    project.edit("tokenizer_config.json", chat_template=template)
    return modelfile("./a.gguf", Tokenizer(project.model))


def test_it_follows_the_export_until_the_user_edits_it(small_project, gpuready):
    file = small_project.root / "a/Modelfile"
    gpuready("export", "--out", "a")
    assert file.read_text() == EXPECTED
    gpuready("export", "--out", "a.gguf")
    assert file.read_text().startswith("FROM ../a.gguf\n")
    file.write_text("mine")
    for _ in range(2):
        result = gpuready("export", "--out", "a", "--quant", "f16")
        assert (result.code, "FROM ./model-f16.gguf" in result.err) == (0, True)
        assert file.read_text() == "mine"


def test_a_default_system_prompt_is_kept_as_text(small_project):
    text = written(small_project, DEFAULT_SYSTEM + CHATML)
    assert r'{{- else }}{{ "Be \"\"\"{{kind.\n<|im_start|>user\n" }}' in text


def test_without_a_system_role_that_text_leads_the_first_message(small_project):
    text = written(small_project, NO_SYSTEM + CHATML)
    assert r'{{ "<|im_start|>user\n" }}{{ .System }}{{ "\n\n" }}' in text


@pytest.mark.parametrize("template", [NUMBERED, "{{ messages[-1].content }}", None])
def test_no_template_is_better_than_a_wrong_one(small_project, template):
    assert "TEMPLATE" not in written(small_project, template)


def test_the_first_token_is_left_to_ollama_only_where_it_adds_one(small_project):
    assert SPECIAL[0] in written(small_project, "{{ bos_token }}" + CHATML)
    backend = Tokenizer(small_project.model).backend
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)]
    )
    backend.save(str(small_project.model / "tokenizer.json"))
    assert SPECIAL[0] not in written(small_project, "{{ bos_token }}" + CHATML)
