"""`evaluate` measures what training measured, and claims no more than its rows show."""

import json
import random
import shutil
from html.parser import HTMLParser

import pytest

from gpuready.facts import Facts, Options
from gpuready.project import Project as Found
from gpuready.training import evaluate_scores as scores
from gpuready.training.evaluate_rows import choose_rows
from gpuready.training.export_cache import merged_gguf
from gpuready.training.train import train
from gpuready.training.tuned import open_tuned
from gpuready.workers import client
from gpuready.workers.token_store import TokenReader
from gpuready.workflow.start import judged_run
from standins.project import CHATML, WORDS, Project, chat, turns, write_lines

ANSWER = '{"a":1}'
MARKUP = "</pre><script>alert(1)</script>{{ 7 * 7 }}"
ADAPTER = "outputs/run/adapter"
# Logits in several parts, and batches that are halved as on a full GPU, on other architectures.
IN_PARTS = """
import torch, transformers
from gpuready.workers.training import evaluate
evaluate._LOGIT_POSITIONS, answer = 3, evaluate._answer
def cramped(model, prompts, stop_ids):
    if len(prompts) > 2:
        raise torch.cuda.OutOfMemoryError
    return answer(model, prompts, stop_ids)
evaluate._answer = cramped
torch.manual_seed(0)
torch.set_grad_enabled(False)
for family in ("gemma2", "gpt2", "granite", "mixtral"):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=99, hidden_size=32, intermediate_size=32, num_hidden_layers=2,
        num_attention_heads=2, num_key_value_heads=2, initializer_range=0.5, logits_scaling=3.0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.generation_config = transformers.GenerationConfig(max_new_tokens=6, pad_token_id=0)
    ids = list(range(3, 17))
    labels = [-100] * 4 + ids[4:8] + [-100] * 2 + ids[10:]
    own = model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss
    assert abs(evaluate._summed_loss(model, ids, labels) / 8 / own - 1) < 1e-4, family
    prompts = [ids[:length] for length in (2, 9, 5, 14, 7)]
    request = {"prompts": prompts, "max_new_tokens": 6, "stop_ids": []}
    alone = [answer(model, [prompt], [])[0] for prompt in prompts]
    assert evaluate._answer_all(model, request) == alone, family
"""


def row(number, answer=ANSWER, **fields):
    question = " ".join(random.Random(number).choices(WORDS, k=2 + number % 5))
    return {"messages": turns(f"{number} {question}", answer), **fields}


def facts_of(python=None):
    return Facts(Found.find(), Options(python=python and str(python), device="cpu"))


@pytest.fixture(scope="module")
def trained_once(tmp_path_factory, warm_server, torch_python):
    """A model that has learnt to give one answer, whatever it is asked."""
    project = Project(tmp_path_factory.mktemp("trained") / "project")
    write_lines(project.train, map(row, range(32)))
    rows = [row(100 + n, expected="allow") for n in range(6)]
    rows += [row(106, "oak", expected="block"), row(107, '{"a": 1}')]
    rows[0]["messages"].insert(0, {"role": "system", "content": MARKUP[:12]})
    write_lines(project.eval, rows)
    # Sampling settings that evaluation must not follow.
    project.edit("generation_config.json", do_sample=True, temperature=9.0, eos_token_id=2)
    project.set(
        training={
            "learning_rate": 0.01, "per_device_train_batch_size": 8, "num_train_epochs": 8,
            "gradient_checkpointing": False,
        }
    )  # fmt: skip
    with pytest.MonkeyPatch.context() as patch:
        warm_server.serve(patch)
        patch.chdir(project.root)
        return project, train(judged_run(facts_of(torch_python))).summary


@pytest.fixture
def trained(trained_once, small_project, warm_workers):
    shutil.copytree(trained_once[0].root, small_project.root, dirs_exist_ok=True)
    small_project.settings = dict(trained_once[0].settings)
    return small_project


@pytest.fixture
def evaluate(gpuready, torch_python):
    def run(*flags, code=0):
        result = gpuready("evaluate", "--json", "--device", "cpu", "--python", torch_python, *flags)
        assert result.code == code, result.out + result.err
        return result.json

    return run


def guard(project, body):
    (project.root / "guard.py").write_text(f"def allows(text):\n    {body}\n")
    project.set(safety={"guard": "guard:allows", "probes": "probes.jsonl"})


def counts(side):
    return {name: (s["count"], s["of"]) for name, s in side.items() if isinstance(s, dict)}


def test_it_finds_what_training_taught(trained, trained_once, evaluate):
    guard(trained, f"return text == {ANSWER!r}")
    result, summary = evaluate(), trained_once[1]
    assert result["base"]["loss"] == pytest.approx(summary["eval_loss_before"], rel=1e-4)
    assert result["tuned"]["loss"] == pytest.approx(summary["eval_loss_after"], rel=1e-4)
    assert counts(result["tuned"]) == {
        "exact_match": (7, 8), "valid_json": (7, 7), "stops": (8, 8), "guard_agreement": (6, 7),
    }  # fmt: skip
    base = counts(result["base"])
    assert (base["exact_match"], base["guard_agreement"]) == ((0, 8), (1, 7))
    assert result["change"]["exact_match"] == {"verdict": "better", "gained": 7, "lost": 0}
    assert result["change"]["guard_agreement"] == {"verdict": "unclear", "gained": 6, "lost": 1}
    worst = result["rows"][0]
    assert (worst["line"], worst["reference"], worst["tuned"]["answer"]) == (7, "oak", ANSWER)
    assert (result["verdict"], result["html"].endswith("run/evaluation.html")) == ("better", True)

    # Alone, a row has no padding.
    alone = evaluate("--rows", "1")
    (same,) = (found for found in result["rows"] if found["line"] == alone["rows"][0]["line"])
    assert alone["rows"][0]["base"]["answer"] == same["base"]["answer"]
    assert (alone["verdict"], "random 1 of 8" in alone["notes"][0]) == ("unclear", True)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_odd_rows_are_named_and_their_text_stays_text(trained, evaluate):
    guard(trained, "raise ValueError('<b>no</b>')")
    rows = [{"messages": turns(MARKUP, "<i>"), "expected": "allow"}, {"messages": []}]
    write_lines(trained.eval, [*rows, row(3), row(200, "oak " * 20)])
    result = evaluate("--tokens", "8", "--html", "pages/a.html")
    notes = " ".join(result["notes"])
    for words in (
        "left out 1 row",
        "known for 1 chat",
        "that the training set has too",
        "not measured",
    ):
        assert words in notes
    assert (result["tuned"]["stops"]["of"], result["tuned"]["guard_agreement"]) == (1, None)
    page = Page(trained.root / "pages/a.html")
    assert (MARKUP in page.texts, page.tags & {"script", "i", "b"}) == (True, set())


def test_rows_that_were_trained_are_no_eval_set(trained, gpuready):
    write_lines(trained.eval, map(row, range(8)))
    result = gpuready("evaluate", "--json", "--device", "cpu")
    assert result.code == 1
    assert "is in the training set too" in result.json["error"]


def test_plain_text_has_only_a_loss_and_a_long_document_is_sampled(trained, gpuready, torch_python):
    write_lines(trained.eval, [{"text": " ".join(WORDS * 200)}])
    result = gpuready("evaluate", "--device", "cpu", "--python", torch_python, "--rows", "7")
    assert (result.code, "exact match" in result.out) == (0, False)
    assert "a random 7 of" in result.out
    assert "On 7 rows" in result.out
    assert max(map(len, result.out.splitlines())) <= 80


def test_a_4_bit_base_is_evaluated_as_such(trained, trained_once, evaluate):
    trained.set(quantization={"load_in_4bit": True})
    result = evaluate("--tokens", "8")
    assert 1e-4 < abs(result["base"]["loss"] - trained_once[1]["eval_loss_before"]) < 0.5
    assert result["tuned"]["loss"] < result["base"]["loss"] - 1
    assert "load_in_4bit has changed" in result["notes"][0]


@pytest.mark.slow
def test_working_in_parts_changes_no_result(warm_server):
    warm_server.run(IN_PARTS)


def test_an_adapter_that_does_not_fit_is_not_compared_with_itself(trained, evaluate):
    file = trained.root / ADAPTER / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes().replace(b".layers.", b".blocks."))
    assert "does not fit" in evaluate("--rows", "1", "--tokens", "1", code=1)["error"]


def as_released_with_another_template(project):
    (project.root / ADAPTER / "gpuready.json").unlink()
    project.edit("tokenizer_config.json", chat_template=f"a{CHATML}")


def test_a_copy_is_evaluated_with_its_own_template_and_base(trained, trained_once, evaluate):
    shutil.move(trained.root / ADAPTER, trained.root / "copy")
    other = shutil.copytree(trained.model, trained.root / "other") / "model.safetensors"
    other.write_bytes(other.read_bytes()[:-256] + bytes(256))
    trained.set(model={"base_model": "other", "chat_template": "zephyr", "special_tokens": ["oak"]})
    result = evaluate("--adapter", "copy", "--tokens", "1")
    assert result["tuned"]["loss"] == pytest.approx(trained_once[1]["eval_loss_after"], rel=1e-4)
    assert "the adapter's, not the recipe's" in " ".join(result["notes"])


@pytest.mark.parametrize("flags", [(), ("--html", "outputs/run/evaluation.html")])
def test_ctrl_c_keeps_the_earlier_page(
    trained, gpuready, evaluate, warm_workers, monkeypatch, flags
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    evaluate("--rows", "1", "--tokens", "1")
    before = (page := trained.root / "outputs/run/evaluation.html").read_bytes()
    monkeypatch.setattr(client, "call_ranks", interrupt)
    assert gpuready("evaluate", "--device", "cpu", "--python", warm_workers, *flags).code == 130
    assert page.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda p: p.eval.unlink(), (), "there is no eval set"),
        (lambda p: p.eval.write_text(""), (), "no rows that can be"),
        (lambda p: p.put(2, "{oops", p.eval), (), "eval.jsonl:2"),
        (lambda p: shutil.rmtree(p.root / ADAPTER), (), "or name one with --adapter"),
        (lambda p: (p.root / ADAPTER / "adapter_model.safetensors").unlink(), (), "whole adapter"),
        (as_released_with_another_template, (), "has changed"),
        (lambda p: p.edit(f"../{ADAPTER}/adapter_config.json", num_virtual_tokens=8), (), "LoRA"),
        (lambda p: None, ("--adapter", "model"), "holds no adapter"),
        (lambda p: None, ("--html", "train.jsonl"), "is not a report"),
        (lambda p: None, ("--rows", "0"), "from 1 up"),
    ],
)
def test_mistakes_are_named_before_a_model_is_loaded(
    trained, evaluate, monkeypatch, change, flags, words
):
    monkeypatch.setattr(client, "call_ranks", None)
    change(trained)
    assert words in json.dumps(evaluate(*flags, code=1))


def test_an_environment_without_torch_is_named(trained_once, small_project, environment, gpuready):
    adapter = trained_once[0].root / ADAPTER
    flags = ("--device", "cpu", "--python", environment.python, "--adapter", adapter, "--json")
    assert gpuready("evaluate", *flags).json["code"] == "torch.missing"


@pytest.mark.parametrize("completions_only", [True, False])
def test_the_tokens_are_those_that_training_reads(small_project, completions_only):
    long, unweighted = turns("oak " * 110, "elm " * 30), turns("a", "b", "c", "d")
    unweighted[-1]["weight"] = 0
    chats = [turns("a", "b", "c", "oak elm"), long, turns("oak " * 200, "elm"), unweighted]
    rows = [{"messages": messages} for messages in chats]
    write_lines(small_project.eval, [*rows, {"messages": 1}, {"text": "fir " * 300}, chat(1)])
    small_project.set(training={"train_on_completions_only": completions_only})
    facts = facts_of()
    chosen = choose_rows(small_project.eval, [1, 2, 3, 4, 6, 7], facts.recipe, facts.tokenizer, 100)
    assert [
        {
            "input_ids": list(item.ids),
            "labels": [t if on else -100 for t, on in zip(item.ids, item.trained, strict=True)],
        }
        for item in chosen
    ] == list(TokenReader(facts.data.scans[1].folder))
    prompt, reference = map(facts.tokenizer.decode, (chosen[0].prompt, chosen[0].reference))
    assert prompt == facts.tokenizer.template.render(chats[0][:3], add_generation_prompt=True)
    assert reference == "oak elm<|im_end|>"
    assert [item.line for item in chosen if item.prompt] == [1, 2, 7]


def test_an_adapter_is_merged_again_only_when_it_changes(trained, torch_python, capfd):
    def merge():
        folder, python = trained.root / ADAPTER, str(torch_python)
        file = merged_gguf(
            Found.find(), open_tuned(Found.find(), folder), quant="q8_0", python=python
        )
        return file.read_bytes(), "Merging" in capfd.readouterr().err

    first, merged = merge()
    assert (merged, merge()) == (True, (first, False))
    config = trained.root / ADAPTER / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 1}))
    assert merge()[0] != first
    kept = [path.suffix for path in (trained.root / ".gpuready/merged").rglob("*")]
    assert [suffix for suffix in kept if suffix] == [".gguf"]


@pytest.mark.slow
def test_the_engine_gives_the_answer_that_the_adapter_learnt(trained, gpuready, torch_python):
    flags = ("--adapter", ADAPTER, "--python", torch_python, "--tokens", "12", "--json")
    assert gpuready("generate", "--prompt", "200 oak elm", *flags).json["text"] == ANSWER


@pytest.mark.parametrize(
    ("answer", "reference", "same"),
    [
        ('{"b": [1], "a": 2}', '{"a":2,"b":[1]}', True),
        ('{"a": true}', '{"a": 1}', False),
        ("<think>one way</think>\n 4", "<think>another</think>4", True),
        ("Oak", "oak", False),
        ("[" * 5000, "[]", False),
    ],
    ids=range(5),
)
def test_exact_match(answer, reference, same):
    assert scores.matches(*map(scores.final_answer, (answer, reference))) == same


@pytest.mark.parametrize("text", ["4", '{"a": NaN}', "{} and more", "```json\n{}\n```", ""])
def test_what_is_no_json_answer(text):
    assert scores.as_json(text) is None


@pytest.mark.parametrize(
    ("gained", "lost", "verdict"),
    [(5, 0, "unclear"), (6, 0, "better"), (0, 0, "unclear"), (6, 17, "worse"), (7, 17, "unclear")],
)
def test_a_few_rows_are_no_proof(gained, lost, verdict):
    tuned = [True] * gained + [False] * lost
    base = [not passed for passed in tuned]
    assert scores.compare_rates("stops", [*base, True], [*tuned, True]).verdict == verdict


def test_the_interval_is_wilsons():
    """Newcombe (1998), Statistics in Medicine 17, table I."""
    for count, total, interval in [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611))]:
        passed = [n < count for n in range(total)]
        found = scores.compare_rates("stops", passed, passed).base.interval
        assert found == pytest.approx(interval, abs=1e-4)


def test_noise_is_seldom_called_a_change_in_loss(monkeypatch):
    monkeypatch.setattr(scores, "_RESAMPLES", 100)
    chance = random.Random(0)

    def verdict(shift):
        base = [chance.uniform(10, 40) for _ in range(24)]
        tuned = [loss + chance.gauss(shift, 1) for loss in base]
        return scores.compare_losses(base, tuned, [10] * 24).verdict

    assert [verdict(0) for _ in range(100)].count("unclear") >= 95
    assert (verdict(-2), verdict(2)) == ("better", "worse")
