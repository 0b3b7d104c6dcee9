"""The config, model, data, corpus and safety checks, each on a project with one fault."""

import re
import shutil
from types import SimpleNamespace

import pytest

from standins.project import CHATML, chat, turns, write_lines

CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "weather", "arguments": {}}}],
}
SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture
def preflight(gpuready, small_project):
    def run(only="config,model,data", device="cpu"):
        return gpuready("preflight", "--quick", "--json", "--device", device, "--only", only)

    return run


def lines(finding):
    return [place["line"] for place in finding["where"]]


def test_a_clean_project_raises_nothing(preflight):
    result = preflight()
    assert (result.code, result.raised, result.json["cause"]) == (0, {}, None)


@pytest.mark.parametrize(
    ("row", "code", "status"),
    [
        ('{"messages": [}', "data.syntax", "fail"),
        ('{"messages": "\\ud83d"}', "data.syntax", "fail"),
        ("[" * 5000, "data.syntax", "fail"),
        ({"prompt": "a", "completion": "b"}, "data.bad-field", "fail"),
        (turns("Two and two?", 4), "data.bad-field", "fail"),
        (turns("Hello", " "), "data.bad-field", "fail"),
        ([{"role": "human", "content": "Hi"}], "data.bad-field", "fail"),
        (turns("a", "b", "c"), "data.role-order", "fail"),
        (turns("a", "b")[::-1], "data.role-order", "fail"),
        ([*turns("a"), *turns("b", "c")], "data.role-order", "fail"),
        ([*turns("a", "b"), SYSTEM, *turns("c", "d")], "data.role-order", "fail"),
        ([*turns("Rain?"), CALL], "data.template-error", "fail"),
        (
            {"messages": turns("a", "b"), "tools": [{"name": "weather"}]},
            "data.template-error",
            "fail",
        ),
        (turns("word " * 200, "Yes."), "data.truncated", "warn"),
        (turns("Finish.", "Done<|endoftext|>"), "data.special-token", "warn"),
        (chat(0), "data.duplicates", "warn"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_one_bad_row_is_found_by_its_line(preflight, small_project, row, code, status):
    small_project.put(17, row)
    result = preflight()
    assert (result.raised, result.code) == ({code: status}, int(status == "fail"))
    assert result.check(code)["where"] == [{"file": "train.jsonl", "line": 17}]


def test_independent_faults_are_all_reported_at_once(preflight, small_project):
    small_project.put(1, "{")
    small_project.put(9, turns("a", "<|im_end|>b"))
    small_project.put(3, chat(5), small_project.eval)
    small_project.set(lora={"target_modules": ["q_proj", "v_porj"]})
    assert set(preflight().raised) == {
        "data.syntax",
        "data.special-token",
        "data.leakage",
        "model.unknown-target",
    }


def test_a_shared_prompt_is_told_from_a_shared_row(preflight, small_project):
    small_project.put(
        2, turns(chat(5)["messages"][0]["content"].upper(), "other"), small_project.eval
    )
    assert preflight().raised == {"data.leakage": "warn"}
    small_project.put(6, chat(7), small_project.eval)
    row, prompt = (f for f in preflight().json["checks"] if f["code"] == "data.leakage")
    assert (row["detail"].rpartition(" ")[2], lines(row)) == ("row", [6])
    assert (prompt["detail"].rpartition(" ")[2], lines(prompt)) == ("prompt", [2])


def test_the_length_that_is_suggested_keeps_the_rows(preflight, small_project):
    small_project.set(model={"max_seq_length": 20})
    finding = preflight().check("data.truncated")
    assert finding["status"] == "fail"
    enough = int(re.search(r"(\d+) to keep every row", finding["fix"])[1])
    small_project.set(model={"max_seq_length": enough - 1})
    assert "data.truncated" in preflight().raised
    small_project.set(model={"max_seq_length": enough})
    assert preflight().raised == {}


@pytest.mark.parametrize(
    ("template", "raised"),
    [
        (None, {"model.no-template": "fail"}),
        ("{% if %}", {"model.damaged": "fail"}),
        (CHATML.replace("<|im_end|>", ""), {"data.no-eos": "fail"}),
        (CHATML.replace("<|im_end|>", "<|endoftext|>"), {"data.no-eos": "fail"}),
        ("{{ bos_token * 2 }}" + CHATML, {"data.double-bos": "warn"}),
        ("{{ raise_exception('no') }}", {"data.template-error": "fail"}),
        ("{{ messages.__class__.__mro__ }}", {"data.template-error": "fail"}),
        (CHATML.replace("m.content", "m.text"), {"data.template-error": "fail"}),
    ],
)
def test_templates(preflight, small_project, template, raised):
    assert preflight().raised == {}  # so that a cached result would show
    small_project.edit("tokenizer_config.json", chat_template=template)
    assert preflight().raised == raised


def test_the_recipe_can_supply_a_template(preflight, small_project):
    small_project.edit("tokenizer_config.json", chat_template=None)
    assert preflight().check("model.no-template")["where"][0]["file"] == "training/config.yaml"
    (small_project.root / "chat.jinja").write_text(CHATML)
    small_project.set(model={"chat_template": "chat.jinja"})
    assert preflight().raised == {}


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (lambda p: p.set(model={"base_model": "./elsewhere"}), "model.unavailable"),
        (lambda p: p.set(model={"max_seq_length": 513}), "model.context-exceeded"),
        (lambda p: p.edit("config.json", vocab_size=300), "model.vocab-mismatch"),
        (lambda p: p.edit("config.json", num_hidden_layers=3), "model.damaged"),
        (lambda p: p.edit("config.json", tie_word_embeddings=False), "model.damaged"),
        (
            lambda p: p.edit("config.json", quantization_config={"quant_method": "awq"}),
            "model.unavailable",
        ),
        (lambda p: (p.model / "config.json").write_text("{"), "model.damaged"),
        (lambda p: (p.model / "tokenizer.json").write_text("{}"), "model.damaged"),
        (lambda p: (p.model / "model.safetensors").unlink(), "model.damaged"),
        (
            lambda p: (f := p.model / "model.safetensors").write_bytes(f.read_bytes()[:-9]),
            "model.damaged",
        ),
        (
            lambda p: (p.model / "model.safetensors").write_text("version https://git-lfs"),
            "model.damaged",
        ),
        (lambda p: p.train.unlink(), "data.missing"),
        (lambda p: p.train.write_text("\n"), "data.missing"),
        (lambda p: p.eval.unlink(), "data.missing"),
        (lambda p: p.set(training={"learning_rat": 1}), "config.unknown-key"),
    ],
)
def test_one_fault_in_the_project(preflight, small_project, change, code):
    change(small_project)
    result = preflight()
    assert (result.code, result.raised) == (1, {code: "fail"})


@pytest.mark.parametrize(
    ("targets", "fix"),
    [(["q_proj", "v_porj"], "did you mean v_proj?"), (["proj"], "_proj"), (["mlp"], "use one of"),
     (["input_layernorm"], "use one of"), ("q_proj", "[q_proj]"), ("(", "write a list"),
     (r".*\.(q|v)_proj", None), (["self_attn.o_proj", "lm_head"], None)],
)  # fmt: skip
def test_lora_targets_match_as_in_peft(preflight, small_project, targets, fix):
    small_project.set(lora={"target_modules": targets})
    finding = preflight().check("model.targets")
    assert (fix in finding["fix"]) if fix else finding["status"] == "pass"


def test_a_mistake_in_the_recipe_does_not_change_which_python_is_judged(
    preflight, small_project, environment
):
    small_project.set(env={"python": str(environment.python)}, lora={"rank": 8})
    report = preflight("python,config").json
    assert (report["cause"], report["python"]["path"]) == (
        "config.unknown-key",
        str(environment.python),
    )


def test_quick_says_that_an_uncached_model_went_unchecked(preflight, small_project):
    small_project.set(model={"base_model": "nobody/nothing"})
    assert "nobody/nothing is in no local cache" in preflight().json["summary"]
    small_project.put(4, "{")
    assert preflight().raised == {"data.syntax": "fail"}


@pytest.mark.parametrize(
    "setting",
    [{"training": {"bf16": True}}, {"model": {"attn_implementation": "flash_attention_2"}},
     {"quantization": {"load_in_4bit": True, "bnb_4bit_compute_dtype": "bfloat16"}}],
)  # fmt: skip
def test_settings_that_an_older_gpu_lacks(preflight, small_project, machine, setting):
    small_project.set(**setting)
    machine.gpus({"sm": 75}, {"sm": 80})
    assert (
        "needs capability 8.0; the Stand-in has 7.5"
        in preflight("config", "cuda").check("config.unsupported-on-gpu")["detail"]
    )
    assert preflight("config", "cpu").raised == {}


def test_too_little_disk_or_memory(preflight, machine, monkeypatch):
    assert preflight("host").raised == {}
    machine.host(memory=2**29)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert preflight("host").raised == {"host.disk": "fail", "host.ram": "fail"}


class TestPrepared:
    @pytest.fixture(autouse=True)
    def prepared(self, gpuready, small_project):
        self.source = small_project.root / "raw/a.jsonl"
        write_lines(self.source, [chat(n, category="ab"[n % 2]) for n in range(20)])
        small_project.set(data={"sources": ["raw"], "synthetic_sources": ["made.jsonl"]})
        assert gpuready("prepare", "--force").code == 0

    @pytest.mark.parametrize(
        "change",
        [
            lambda p: p.put(1, chat(77), p.root / "raw/a.jsonl"),
            lambda p: write_lines(p.root / "raw/b.jsonl", [chat(77)]),
            lambda p: p.set(data={"eval_split": 0.5}),
        ],
    )
    def test_stale_until_prepared_again(self, preflight, gpuready, small_project, change):
        assert preflight().raised == {}
        change(small_project)
        assert preflight().raised == {"data.stale": "fail"}
        gpuready("prepare")
        assert preflight().raised == {}

    def test_sources_left_on_another_machine_are_not_stale(self, preflight):
        self.source.unlink()
        assert preflight().check("data.fresh")["status"] == "skip"

    def test_a_finding_also_points_into_the_source(self, preflight, gpuready, small_project):
        small_project.put(13, turns("a", "b<|im_end|>"), self.source)
        gpuready("prepare")
        assert {"file": "raw/a.jsonl", "line": 13} in preflight().check("data.special-token")[
            "where"
        ]

    def test_thresholds_count_examples_that_are_not_synthetic(
        self, preflight, gpuready, small_project
    ):
        small_project.set(corpus={"min_curated": 20, "min_per_category": 10, "min_eval": 4})
        assert (preflight("corpus").raised, gpuready("threshold").code) == ({}, 0)
        write_lines(
            small_project.root / "made.jsonl", [chat(n, category="c") for n in range(50, 70)]
        )
        small_project.set(corpus={"min_curated": 21, "categories": ["c"]})
        assert gpuready("prepare", "--include-synthetic", "--json").json["read"] == 40
        result = preflight("data,corpus")
        assert result.raised == {"corpus.below-threshold": "fail"}
        assert (
            result.check("corpus.threshold")["detail"]
            == "curated examples: 20 of 21; category c: 0 of 10"
        )
        table = gpuready("threshold", "--json")
        assert (table.code, [quota["shortfall"] for quota in table.json["quotas"]]) == (
            1,
            [1, 0, 0, 10, 0],
        )


class TestGuard:
    @pytest.fixture
    def guarded(self, preflight, small_project):
        def run(body, probes=(("bad", "block"), ("good", "allow")), only="safety"):
            (small_project.root / "my_guard.py").write_text(f"def judge(text):\n    {body}\n")
            write_lines(
                small_project.root / "probes.jsonl", [{"input": t, "expect": e} for t, e in probes]
            )
            small_project.set(
                safety={"guard": "my_guard:judge", "probes": "probes.jsonl", "timeout": 3}
            )
            return preflight(only)

        return run

    @pytest.mark.parametrize(
        ("body", "code"),
        [("print('noise'); return text != 'bad'", None), ("return True", "safety.bypassed"),
         ("return False", "safety.over-blocking"), ("return 'refused'", "safety.bypassed"),
         ("raise KeyError", "safety.bypassed"), ("raise SystemExit(0)", "safety.bypassed"),
         ("while True: pass", "safety.bypassed"), ("def", "safety.bypassed")],
    )  # fmt: skip
    def test_guards(self, guarded, body, code):
        assert guarded(body).raised == ({code: "fail"} if code else {})

    def test_probes_must_try_both_sides(self, guarded):
        assert guarded("return False", [("bad", "block")]).raised == {
            "safety.over-blocking": "fail"
        }
        assert lines(
            guarded("return False", [("a", "block"), ("b", "maybe")]).check("safety.bypassed")
        ) == [2]

    def test_the_guard_must_agree_with_every_example(self, guarded, small_project):
        small_project.set(corpus={"min_curated": 1})
        write_lines(
            small_project.train,
            [chat(n, expected="block" if n == 6 else "allow") for n in range(9)],
        )
        assert lines(
            guarded("return text != 'bad'", only="corpus").check("corpus.below-threshold")
        ) == [7]

    def test_an_absent_gate_is_skipped_and_says_so(self, preflight):
        assert (
            preflight("safety").check("safety.probes")["detail"]
            == "the recipe has no safety section"
        )
