"""The user's own scripts under the observer, with the real transformers, peft and TRL."""

import math
import os

import psutil
import pytest

from gpuready.model.weights import read_weights
from gpuready.observe import patience
from gpuready.observe.sandbox import can_confine
from standins.project import write_lines
from standins.scripts import DATA, LOAD, LOOP, SAVE, TRAIN, TRAINER, ScriptProject

SLOW = pytest.mark.slow
WHOLE = (LOAD, DATA, TRAINER, TRAIN, SAVE)
LORA = """
import peft
model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"]))
"""


@pytest.fixture
def script(small_project, gpuready, warm_workers, monkeypatch):
    monkeypatch.setattr("gpuready.checks.rehearsal.can_confine", lambda: True)
    monkeypatch.setattr("gpuready.facts.inspection.can_confine", lambda: True)
    return ScriptProject(small_project, gpuready, warm_workers)


@pytest.fixture
def cold(small_project, gpuready, torch_python):
    """In fresh interpreters under the kernel's confinement, as a user's command is."""
    if not can_confine():
        pytest.skip("this kernel refuses no write")
    return ScriptProject(small_project, gpuready, torch_python)


@pytest.mark.parametrize(
    ("split", "warns"),
    [
        ("data.train_test_split(4)", True),
        ("data.train_test_split(4, seed=0); data.train_test_split(4, None, False)", False),
        ("T.set_seed(0); data.train_test_split(4)", False),
    ],
)
def test_a_split_that_evaluate_could_not_repeat_is_named(script, split, warns):
    result = script.write(LOAD, DATA, split, TRAINER, TRAIN, SAVE).preflight(only="run.effects")
    assert result.raised == ({"data.unseeded-split": "warn"} if warns else {})
    if warns:
        assert result.check("data.unseeded-split")["where"] == [script.place_of(split)]


def test_a_script_that_assumes_a_gpu_is_not_told_to_repair_torch_for_the_cpu(script):
    result = script.write(LOAD, "model.cuda()", DATA, TRAINER, TRAIN, SAVE).preflight(card=None)
    finding = result.check("config.needs-gpu")
    assert finding["where"] == [script.place_of("model.cuda()")]
    assert "is_available()" in finding["fix"]
    assert script.preflight().raised == {}


def test_a_script_that_assumes_a_gpu_gets_its_plan_memory_and_time(script):
    on_gpu = 'device_map="auto", dtype=torch.bfloat16'
    script.write(
        LOAD.replace('LM.from_pretrained("model"', f'LM.from_pretrained("model", {on_gpu}'),
        """
        assert torch.cuda.is_bf16_supported() and "4090" in torch.cuda.get_device_name(0)
        assert torch.ones(2, device="cuda").is_cuda and torch.Generator("cuda")
        """,
        LORA, DATA, TRAINER.replace("save_steps", "bf16=True, save_steps"), TRAIN,
        """
        base = T.AutoModelForCausalLM.from_pretrained("model").cuda()
        merged = peft.PeftModel.from_pretrained(base, "out/checkpoint-80").merge_and_unload()
        merged.generate(**tok("red", return_tensors="pt").to("cuda"), max_new_tokens=4000)
        merged.save_pretrained("merged")
        if not torch.cuda.is_available():
            print("no GPU")
        """,
    )  # fmt: skip
    result = script.preflight(only="")
    assert (result.code, result.raised) == (0, {}), result.json["summary"]
    plan = result.json["plan"]
    assert (plan["trainer"], plan["steps"], plan["adapter"]) == ("command", 300, "lora")
    assert result.json["memory"]["total"] > 0
    assert result.json["estimate"]["seconds"] > 0
    line = script.place_of("no GPU")["line"]
    assert result.json["rehearsal"]["unreached_lines"] == [f"train.py:{line}"]


def test_an_error_after_training_is_named_at_its_line(script):
    script.write(LOAD, DATA, TRAINER, TRAIN, "trainer.save_model(args.out_dir)")
    finding = script.preflight().check("run.script-error")
    assert "after all 300 steps" in finding["detail"]
    assert finding["where"] == [script.place_of("out_dir")]


@pytest.mark.parametrize(
    "guarded",
    [
        "trainer.train_dataset = [{}]; trainer.train()",
        pytest.param("trainer.train(); trainer.save_model(args.out_dir)", marks=SLOW),
    ],
)
def test_an_error_that_the_script_swallows_fails(script, guarded):
    script.write(LOAD, DATA, TRAINER, f"try:\n    {guarded}\nexcept Exception:\n    pass")
    result = script.preflight()
    assert result.code == 1
    assert script.place_of(guarded) in result.check("run.rehearsal")["where"]
    assert "catches an error" in result.json["summary"]


def test_a_removed_argument_gets_its_new_name_and_the_pins_are_mentioned(script):
    script.write(LOAD, DATA, TRAINER.replace("per_device_train", "evaluation_strategy='no', per"))
    (script.root / "requirements.txt").write_text("transformers==4.40.0  # old\n")
    finding = script.preflight().check("run.rehearsal")
    assert finding["status"] == "fail"
    assert "requirements.txt asks for transformers==4.40.0" in finding["detail"]
    assert "eval_strategy" in finding["fix"]
    assert "4.50.3" in finding["fix"]
    assert finding["where"][0] == script.place_of("evaluation_strategy")


def test_an_argument_that_passes_through_a_hook_is_still_the_scripts(script):
    script.write(LOAD, DATA, TRAINER.replace("data_collator=", "tokenizer=tok, data_collator="))
    assert "processing_class" in script.preflight().check("run.rehearsal")["fix"]


@pytest.mark.parametrize(
    ("line", "excuse"),
    [
        ("import a_package_of_the_gpu_machine", "not installed here"),
        ("os.environ['ONLY_THERE']", "a variable"),
        ("open('/mnt/only/there.json')", "a file that the GPU machine may have"),
        pytest.param("model.lm_head(torch.ones(4096))", "the small copy", marks=SLOW),
        pytest.param("trainer.train(); int(tok.decode(model.generate()[0]))", "random", marks=SLOW),
    ],
)
def test_what_the_real_run_may_not_meet_is_unproven_at_its_line(script, line, excuse):
    script.write(LOAD, DATA, TRAINER, line)
    result = script.preflight()
    assert result.code == 3
    assert excuse in result.check("run.rehearsal")["detail"]
    assert result.check("run.rehearsal")["where"] == [script.place_of(line)]


def test_a_missing_file_of_the_project_fails(script):
    script.write("open('absent.json')")
    assert script.preflight().raised == {"run.file-missing": "fail"}


@pytest.mark.parametrize(
    ("parts", "raised", "at"),
    [
        (
            (LOAD, DATA, "collate = T.DataCollatorForLanguageModeling(tok, mlm=False)",
             "data = data.remove_columns('labels')", TRAINER, TRAIN, SAVE),
            {"data.no-eos": "warn"}, "data_collator",
        ),
        pytest.param(
            (LOAD, "tok.add_tokens([*map('<{}>'.format, range(999)), 'RED'])",
             DATA.replace("+ tok", "+ 'RED' + tok"),
             TRAINER, TRAIN),
            {"model.vocab-mismatch": "fail"}, "add_tokens", marks=SLOW,
        ),
        pytest.param(
            (LOAD, "model.half()", DATA, TRAINER.replace("save_steps", "fp16=True, save_steps"),
             TRAIN, SAVE),
            {"config.mixed-dtypes": "fail"}, "AutoModelForCausalLM", marks=SLOW,
        ),
        pytest.param(
            (LOAD, "base = model", LORA, DATA, TRAINER, TRAIN, "base.save_pretrained('tuned')"),
            {"run.bad-save": "fail"}, "TrainingArguments", marks=SLOW,
        ),
        pytest.param(
            (LOAD, DATA, LOOP.replace("optimizer.step()", "model.zero_grad(); optimizer.step()")),
            {"run.nothing-learnt": "fail"}, "lr=", marks=SLOW,
        ),
    ],
)  # fmt: skip
def test_a_fault_that_raises_nothing_here_is_found(script, parts, raised, at):
    result = script.write(*parts).preflight()
    assert result.raised == raised
    assert script.place_of(at) in result.check(*raised)["where"]


def test_a_loop_of_its_own_keeps_its_real_steps(script):
    result = script.write(LOAD, DATA, LOOP).preflight()
    assert (result.code, result.raised) == (0, {}), result.json["summary"]
    plan = result.json["plan"]
    assert (plan["steps"], plan["batch_size"], plan["gradient_accumulation_steps"]) == (25, 4, 2)


def test_a_notebook_names_the_cell_and_the_line(script):
    script.write_notebook(
        "%%capture\n!pip install -q transformers\n",
        "from google.colab import drive\ndrive.mount('/content/drive')\n%cd /content",
        LOAD + DATA + TRAINER.replace('"out"', '"/content/drive/MyDrive/out"'),
        "%%time\ntrainer.train()",
        "while input() != 'quit':\n    pass\n!ls /content/drive/MyDrive/out > listing\n"
        "assert 'checkpoint-300' in open('listing').read()\ntrainer.save_modle()",
    )
    finding = script.preflight("train.ipynb").check("run.rehearsal")
    assert finding["status"] == "fail"
    assert finding["where"] == [{"file": "train.ipynb:cell 6", "line": 5}]
    assert not os.path.exists("/content/drive/MyDrive/out")


def test_a_shell_script_with_a_launcher_changes_nothing_and_says_what_it_would(cold, tmp_path):
    (elsewhere := tmp_path / "runs/old").mkdir(parents=True)
    (elsewhere / "notes.txt").write_text("mine")
    cold.write(LOAD, DATA, TRAINER.replace('"out"', "os.environ['OUT']"), TRAIN, SAVE)
    cold.write(
        f"""
        set -e
        python -m pip install nothing-at-all
        export OUT={elsewhere}
        rm -r $OUT
        torchrun --nproc-per-node 2 train.py
        test -d {elsewhere}/checkpoint-150
        """,
        name="run.sh",
    )
    before = cold.contents()
    result = cold.preflight("bash", "run.sh", card="2x H100")
    assert (result.code, result.raised) == (0, {"run.deletes-files": "warn"}), result.json[
        "summary"
    ]
    assert "notes.txt" in result.check("run.deletes-files")["detail"]
    assert (result.json["plan"]["steps"], result.json["plan"]["gpus"]) == (150, 2)
    assert cold.contents() == before
    assert [file.name for file in elsewhere.iterdir()] == ["notes.txt"]


@SLOW
def test_a_streamed_hub_dataset_and_a_push(cold, hub, monkeypatch):
    hub.add_dataset("me/chats", {"train.jsonl": cold.project.train.read_bytes()})
    hub.add_model("me/base", cold.project.model)
    monkeypatch.setenv("HF_TOKEN", "hf_x")
    cold.write(
        LOAD.replace('"model"', '"me/base"'),
        DATA.replace('"json", data_files="train.jsonl"', '"me/chats", streaming=True'),
        TRAINER.replace("num_train_epochs=30", "max_steps=5000"), TRAIN,
        "model.push_to_hub('me/tuned')",
    )  # fmt: skip
    result = cold.preflight()
    assert (result.code, result.json["plan"]["steps"]) == (0, 5000), result.json["summary"]
    assert "push to me/tuned" in result.json["rehearsal"]["sends"]
    assert [request for request in hub.requests if request[0] == "PUT"] == []


def test_a_script_that_hangs_is_ended_with_all_that_it_started(cold, monkeypatch):
    monkeypatch.setattr(patience, "MOST_IDLE_SECONDS", 1)
    cold.write(
        """
        import subprocess, threading
        subprocess.Popen(["sleep", "987"], start_new_session=True)
        threading.Event().wait()
        """
    )
    result = cold.preflight()
    assert result.code == 3
    assert result.check("run.rehearsal")["where"] == [cold.place_of("Event")]
    assert not any(p.info["cmdline"] == ["sleep", "987"] for p in psutil.process_iter(["cmdline"]))


@SLOW
def test_a_pass_says_that_it_is_for_other_versions_than_are_pinned(script):
    (script.root / "requirements.txt").write_text("peft==0.4.0\n")
    assert script.write(*WHOLE).preflight().raised == {"stack.other-versions": "warn"}


@SLOW
def test_a_tracker_that_the_trainer_refuses_still_fails(script):
    script.write(LOAD, DATA, TRAINER.replace("save_steps", "report_to='wnadb', save_steps"), TRAIN)
    assert "wnadb" in script.preflight().json["summary"]


@SLOW
def test_resuming_from_no_checkpoint_fails(script):
    script.write(LOAD, DATA, TRAINER, "trainer.train(resume_from_checkpoint=True)")
    finding = script.preflight(only="run.resume").check("run.cannot-resume")
    assert (finding["status"], finding["where"]) == ("fail", [script.place_of("resume_from")])


@SLOW
def test_another_model_that_is_still_loaded_takes_its_share_of_the_card(script):
    teacher = "teacher = T.AutoModelForCausalLM.from_pretrained('model')"
    alone, beside = (
        script.write(LOAD, more, *WHOLE[1:]).preflight(only="run.memory").json["memory"]
        for more in ("pass", teacher)
    )
    weights = (script.project.model / "model.safetensors").stat().st_size
    assert alone["available"] - beside["available"] == pytest.approx(weights, rel=0.05)


@SLOW
def test_another_model_counts_as_unsloth_would_load_it(script):
    def free(loading):
        second = f"import unsloth; teacher, _ = unsloth.FastModel.from_pretrained({loading})"
        result = script.write(LOAD, second, *WHOLE[1:]).preflight(only="run.memory")
        return result.json["memory"]["available"]

    shapes = read_weights([script.project.model / "model.safetensors"]).shapes
    in_layers = sum(math.prod(shape) for name, shape in shapes.items() if ".layers." in name)
    saved = free("'model'") - free("'model', load_in_4bit=False")
    assert saved == pytest.approx(1.5 * in_layers, rel=0.05)


def test_a_misspelt_target_fails_as_it_does_in_a_config(script):
    lora = LORA.replace('["q_proj"]', '["q_proj", "v_porj"], modules_to_save=["lm_haed"]')
    result = script.write(LOAD, lora, *WHOLE[1:]).preflight(only="model.targets")
    found = [(c["status"], c["fix"]) for c in result.json["checks"] if c["id"] == "model.targets"]
    assert found == [("fail", "did you mean v_proj?"), ("fail", "did you mean lm_head?")]
    assert result.check("model.targets")["where"] == [script.place_of("v_porj")]


@SLOW
def test_a_layer_that_trains_beside_the_adapter_is_to_be_saved_with_it(script):
    more = "model.base_model.model.model.norm.weight.requires_grad = True"
    result = script.write(LOAD, LORA, more, *WHOLE[1:]).preflight()
    assert result.check("run.bad-save")["fix"] == "name that layer in modules_to_save"
    saving = LORA.replace("r=4", "r=4, modules_to_save=['model.norm']")
    result = script.write(LOAD, saving, *WHOLE[1:]).preflight(only="model.targets,run.result")
    assert result.raised == {}


@SLOW
@pytest.mark.parametrize(
    ("saving", "raised"), [("reference", {"run.bad-save": "fail"}), ("model.bfloat16()", {})]
)
def test_an_untrained_copy_does_not_pass_for_the_trained_model(script, saving, raised):
    reference = 'reference = T.AutoModelForCausalLM.from_pretrained("model")'
    gentle = TRAINER.replace("save_steps", "learning_rate=1e-5, save_steps")
    script.write(LOAD, reference, DATA, gentle, TRAIN, f"{saving}.save_pretrained('tuned')")
    assert script.preflight().raised == raised


def test_a_model_that_is_made_from_a_config_is_unproven(script):
    made = LOAD.replace('LM.from_pretrained("model")', "LM.from_config(config)")
    made = made.replace("model =", 'config = T.AutoConfig.from_pretrained("model")\nmodel =')
    result = script.write(made, *WHOLE[1:]).preflight(only="run.memory")
    assert (result.code, result.raised) == (3, {}), result.json["summary"]


def test_a_script_that_never_trains_is_unproven(script):
    assert script.write("print('hello')").preflight().code == 3


@SLOW
def test_each_training_of_a_script_is_judged(script):
    second = TRAINER.replace("save_steps", "learning_rate=0.0, save_steps")
    result = script.write(*WHOLE, second, TRAIN, SAVE).preflight()
    assert result.check("run.nothing-learnt")["detail"].startswith("training 2: ")


@SLOW
def test_a_large_dataset_is_sampled_and_keeps_its_steps(script):
    row = {"messages": [{"role": "assistant", "content": "red"}]}
    write_lines(script.project.train, [row] * 24_000)
    result = script.write(*WHOLE).preflight()
    assert result.json["plan"]["steps"] == 180_000
    assert "a sample of 10,000 of 24,000 rows" in result.check("run.rehearsal")["detail"]


@SLOW
@pytest.mark.parametrize(
    ("marker", "raised"), [("assistant", {}), ("bot", {"run.nothing-learnt": "fail"})]
)
def test_unsloth_is_stood_in_for(script, marker, raised):
    script.write(
        f"""
        from unsloth import FastLanguageModel
        from unsloth.chat_templates import train_on_responses_only
        import datasets, trl
        model, tok = FastLanguageModel.from_pretrained("model", max_seq_length=128)
        model = FastLanguageModel.get_peft_model(model, r=4)
        data = datasets.load_dataset("json", data_files="train.jsonl", split="train")
        args = trl.SFTConfig("out", max_seq_length=128, optim="adamw_8bit")
        trainer = trl.SFTTrainer(model=model, tokenizer=tok, train_dataset=data, args=args)
        train_on_responses_only(trainer, "<|im_start|>user\\n", "<|im_start|>{marker}\\n").train()
        model.save_pretrained_merged("merged", tok)
        """
    )
    result = script.preflight()
    assert result.raised == raised
    assert result.json["plan"]["adapter"] == "qlora"


@SLOW
@pytest.mark.parametrize(
    ("right", "raised"), [("str(n)", {}), ("n", {"run.nothing-learnt": "warn"})]
)
def test_rewards_are_tried_on_the_datasets_own_answers(script, right, raised):
    script.write(
        f"""
        import datasets, trl
        def correct(completions, total, **_):
            return [float(text.endswith(f"<a>{{n}}</a>") and text[3:-4] == {right})
                    for text, n in zip(completions, total)]
        data = datasets.Dataset.from_list([{{"prompt": f"{{n}}", "total": n}} for n in range(8)])
        args = trl.GRPOConfig("out", num_generations=2, max_steps=4)
        trl.GRPOTrainer("model", correct, args, train_dataset=data).train()
        """
    )
    assert script.preflight().raised == raised


def test_inspect_shows_an_example_of_the_real_batches(script):
    shown = script.write(*WHOLE).run("inspect", "--row", "2").json
    answer = script.project.train.read_text().splitlines()[1]
    (part,) = shown["parts"]
    assert part["kind"] == "trained"
    assert part["text"].removesuffix("<|im_end|>") in answer


def test_a_remedy_is_in_the_scripts_own_words(script):
    script.project.edit("config.json", vocab_size=50_000, max_position_embeddings=4096)
    (script.project.model / "model.safetensors").unlink()
    padded = DATA.replace("Seq2Seq(tok)", "Seq2Seq(tok, pad_to_multiple_of=2048)")
    script.write(LOAD, padded, TRAINER.replace("size=4", "size=32"), TRAIN, SAVE)
    finding = script.preflight(only="run.memory,data.batches").check("run.out-of-memory")
    assert "per_device_train_batch_size=" in finding["fix"]
    assert script.place_of("per_device_train_batch_size") in finding["where"]


def test_without_confinement_a_command_is_not_run(script, monkeypatch):
    monkeypatch.setattr("gpuready.checks.rehearsal.can_confine", lambda: False)
    script.write("raise NameError")
    result = script.preflight()
    assert (result.code, "--uncontained" in result.json["next"]) == (3, True)
    assert script.preflight(flags=["--uncontained"]).code == 1


def test_quick_runs_nothing_and_still_finds_bad_syntax(script, monkeypatch):
    monkeypatch.setattr("gpuready.observe.sandbox.Sandbox.run", lambda *_, **__: 1 / 0)
    assert script.write("x = 1").preflight(flags=["--quick"], only="").code == 0
    result = script.write("x = 1", "def f(:").preflight(flags=["--quick"], only="")
    assert result.check("run.script-error")["where"] == [{"file": "train.py", "line": 2}]
