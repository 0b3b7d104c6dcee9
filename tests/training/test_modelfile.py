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


@pytest.mark.parametrize("template", [NUMBERED, "{{ messages[-1].content }}"])
def test_no_modelfile_is_better_than_a_wrong_template(small_project, gpuready, template):
    gpuready("export", "--out", "a")
    small_project.edit("tokenizer_config.json", chat_template=template)
    assert "No Modelfile is written" in gpuready("export", "--out", "a").err
    assert not (small_project.root / "a/Modelfile").exists()


def test_a_model_without_a_chat_template_needs_none(small_project):
    assert "TEMPLATE" not in written(small_project, None)


def test_the_context_stays_within_a_window_that_ollama_ignores(small_project, gpuready):
    small_project.edit("config.json", model_type="mistral", sliding_window=64)
    assert "-c 64" in gpuready("export", "--out", "a").err
    assert "PARAMETER num_ctx 64\n" in (small_project.root / "a/Modelfile").read_text()


def test_a_file_that_llama_cpp_would_run_wrongly_gets_none(small_project, gpuready):
    small_project.edit("config.json", model_type="smollm3", no_rope_layers=[1, 0])
    assert "it ignores this model's no_rope_layers" in gpuready("export", "--out", "a").err
    assert not (small_project.root / "a/Modelfile").exists()


def test_the_first_token_is_left_to_ollama_only_where_it_adds_one(small_project):
    assert SPECIAL[0] in written(small_project, "{{ bos_token }}" + CHATML)
    backend = Tokenizer(small_project.model).backend
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{SPECIAL[0]} $A", special_tokens=[(SPECIAL[0], 0)]
    )
    backend.save(str(small_project.model / "tokenizer.json"))
    assert SPECIAL[0] not in written(small_project, "{{ bos_token }}" + CHATML)
