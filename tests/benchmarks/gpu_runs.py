"""Predicted memory and time against 52 runs that other people measured on GPUs and published.

python tests/benchmarks/gpu_runs.py PYTHON_WITH_TORCH [--only REGEX]

gpu_runs.json names each run's source. Its restating and its models' shapes are model-written. A run
of another program is given in the config of the trainer with the same habits.

"allocated" is compared with the prediction less its overhead, and nvidia-smi's figure with all of
it. An error is predicted / measured - 1, so a negative one is the dangerous kind.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

GIB = 2**30
CONTEXT = 0.75


def shapes(c):
    """Of the tensors in a Llama-like checkpoint. Norms beyond the usual two are left out."""
    h, f, v, heads = (
        c["hidden_size"],
        c["intermediate_size"],
        c["vocab_size"],
        c["num_attention_heads"],
    )
    d = c.get("head_dim") or h // heads
    q, kv = heads * d, c.get("num_key_value_heads", heads) * d
    out = {"model.embed_tokens.weight": [v, h], "model.norm.weight": [h]}
    if not c.get("tie_word_embeddings"):
        out["lm_head.weight"] = [v, h]
    layer = {
        "input_layernorm": [h],
        "post_attention_layernorm": [h],
        "self_attn.q_proj": [q, h],
        "self_attn.k_proj": [kv, h],
        "self_attn.v_proj": [kv, h],
        "self_attn.o_proj": [h, q],
    }
    if experts := c.get("num_local_experts"):
        layer["block_sparse_moe.gate"] = [experts, h]
        for e in range(experts):
            for name, shape in (("w1", [f, h]), ("w2", [h, f]), ("w3", [f, h])):
                layer[f"block_sparse_moe.experts.{e}.{name}"] = shape
    else:
        layer |= {"mlp.up_proj": [f, h], "mlp.down_proj": [h, f]}
        if c["model_type"] not in ("arcee", "apertus"):
            layer["mlp.gate_proj"] = [f, h]
    for n in range(c["num_hidden_layers"]):
        out |= {f"model.layers.{n}.{name}.weight": shape for name, shape in layer.items()}
    return out


def write_model(folder, facts):
    folder.mkdir()
    base = {
        "torch_dtype": "bfloat16",
        "max_position_embeddings": 131072,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(base | facts))
    header, at = {}, 0
    for name, shape in shapes(facts).items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [at, at := at + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + at)  # a hole: it takes no disk
    words = ["<pad>", "<s>", "</s>", "<unk>", *"abcdefghij"]
    added = [
        {
            "id": i,
            "content": w,
            "single_word": False,
            "lstrip": False,
            "rstrip": False,
            "normalized": False,
            "special": True,
        }
        for i, w in enumerate(words[:4])
    ]
    (folder / "tokenizer.json").write_text(
        json.dumps(
            {
                "version": "1.0",
                "truncation": None,
                "padding": None,
                "added_tokens": added,
                "normalizer": None,
                "pre_tokenizer": {"type": "WhitespaceSplit"},
                "post_processor": None,
                "decoder": None,
                "model": {
                    "type": "WordLevel",
                    "vocab": {w: i for i, w in enumerate(words)},
                    "unk_token": "<unk>",
                },
            }
        )
    )
    (folder / "tokenizer_config.json").write_text(
        json.dumps(
            {
                "tokenizer_class": "PreTrainedTokenizerFast",
                "pad_token": "<pad>",
                "bos_token": "<s>",
                "eos_token": "</s>",
                "unk_token": "<unk>",
            }
        )
    )


def write_rows(folder, s):
    """Whole steps of rows that fill `seq_len`; or of `mean_len`, with one that fills it."""
    step = s["micro_batch"] * s["grad_accum"] * s["gpus"]
    count = step * (math.ceil(1000 / step) if s.get("mean_len") else 2)
    with open(folder / "train.jsonl", "w") as file:
        for n in range(count):
            length = (n and s.get("mean_len")) or s["seq_len"]
            words = (["abcdefghij"[int(d)] for d in f"{n:05}"] + ["a"] * length)[
                : length - 1
            ]  # and EOS
            text = " ".join(words)
            file.write(json.dumps({"text": text, "prompt": words[0], "answer": text[2:]}) + "\n")
    columns = {"prompt": "prompt", "response": "answer"}
    (folder / "dataset_info.json").write_text(
        json.dumps({"rows": {"file_name": "train.jsonl", "columns": columns}})
    )


def config(run, folder):
    """The trainer's name and its config."""
    s = run["settings"]
    adapter, bits, sharding = s["method"] != "full", s.get("quant_bits"), s["sharding"]
    targets = s.get("targets")
    zero = {}
    if sharding.startswith("zero"):
        (folder / "zero.json").write_text(
            json.dumps({"zero_optimization": {"stage": int(sharding[4])}})
        )
        zero = {"deepspeed": "zero.json"}
    precision = {"bf16": s["precision"] == "bf16", "fp16": s["precision"] == "fp16"}
    if run["trainer"] == "axolotl":
        c = {
            "base_model": "model",
            "sequence_len": s["seq_len"],
            "micro_batch_size": s["micro_batch"],
            "gradient_accumulation_steps": s["grad_accum"],
            "optimizer": s["optimizer"],
            "learning_rate": 2e-4,
            "num_epochs": 1,
            "gradient_checkpointing": s["checkpointing"],
            "attn_implementation": s["attention"],
            "pad_to_sequence_len": not s.get("mean_len"),
            **precision,
            **zero,
            "datasets": [{"path": "train.jsonl", "type": "completion"}],
        }
        if adapter:
            c |= {
                "adapter": "qlora" if bits == 4 else "lora",
                "load_in_4bit": bits == 4,
                "load_in_8bit": bits == 8,
                "lora_r": s["rank"],
                "lora_alpha": s["rank"],
                "lora_dropout": s["dropout"],
            }
            c |= (
                {"lora_target_linear": True}
                if targets == "all-linear"
                else {"lora_target_modules": targets}
            )
            c |= {"lora_modules_to_save": s["also_trained"]} if s.get("also_trained") else {}
        if s["loss"] == "chunked":
            c["plugins"] = ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]
        if sharding == "fsdp":
            c |= {"fsdp_version": 2, "fsdp_config": {"reshard_after_forward": True}}
        return "axolotl", c
    c = {
        "model_name_or_path": "model",
        "per_device_train_batch_size": s["micro_batch"],
        "optim": s["optimizer"],
        "gradient_accumulation_steps": s["grad_accum"],
        "num_train_epochs": 1,
        "output_dir": "out",
        **precision,
        **zero,
        **({"fsdp": "full_shard auto_wrap"} if sharding == "fsdp" else {}),
    }
    is_like_trl = (
        run["trainer"] == "trl" or s["weights_dtype"] == "float32" or s["loss"] == "chunked"
    )
    if is_like_trl and run["trainer"] != "llamafactory":
        # Only TRL's config can say that the unquantized weights are float32. TRL never holds
        # the logits whole, except with label smoothing, so that stands for a plain loss.
        c |= {
            "dtype": s["weights_dtype"],
            "max_length": s["seq_len"],
            "attn_implementation": s["attention"],
            "gradient_checkpointing": s["checkpointing"],
            "datasets": [{"path": "json", "data_files": "text.jsonl"}],
        }
        c |= (
            {"label_smoothing_factor": 0.01} if s["loss"] == "whole" else {"use_liger_kernel": True}
        )
        rows = map(json.loads, (folder / "train.jsonl").read_text().splitlines())
        (folder / "text.jsonl").write_text(
            "".join(json.dumps({"text": row["text"]}) + "\n" for row in rows)
        )
        if adapter:
            c |= {
                "use_peft": True,
                "lora_r": s["rank"],
                "lora_dropout": s["dropout"],
                "lora_target_modules": targets,
                "load_in_4bit": bits == 4,
                "load_in_8bit": bits == 8,
                "use_bnb_nested_quant": bool(s.get("double_quant")),
            }
            c |= {"lora_modules_to_save": s["also_trained"]} if s.get("also_trained") else {}
        return "trl", c
    # LLaMA-Factory is transformers' Trainer with peft: half-precision weights and whole logits.
    c |= {
        "stage": "sft",
        "do_train": True,
        "template": "empty",
        "dataset": "rows",
        "dataset_dir": ".",
        "cutoff_len": s["seq_len"],
        "finetuning_type": "lora" if adapter else "full",
        "disable_gradient_checkpointing": not s["checkpointing"],
        "enable_liger_kernel": s["loss"] == "chunked",
        "flash_attn": {"eager": "disabled", "sdpa": "sdpa", "flash_attention_2": "fa2"}[
            s["attention"]
        ],
    }
    if adapter:
        c |= {
            "lora_rank": s["rank"],
            "lora_dropout": s["dropout"],
            "lora_target": "all" if targets == "all-linear" else ",".join(targets),
        }
        c |= {"additional_target": ",".join(s["also_trained"])} if s.get("also_trained") else {}
        c |= (
            {"quantization_bit": bits, "double_quantization": bool(s.get("double_quant"))}
            if bits
            else {}
        )
    elif s["weights_dtype"] == "bfloat16" and not s.get("master_weights"):
        c |= {"pure_bf16": True, "bf16": False}
    return "llamafactory", c


def predict(run, models, args):
    s = run["settings"]
    card, gb = s["card"] or "H200", s["card_gb"] or 999
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_model(folder / "model", models[s["model"]]["config"])
        write_rows(folder, s)
        trainer, values = config(run, folder)
        (folder / "run.yaml").write_text(yaml.safe_dump(values))
        command = [
            sys.executable,
            "-m",
            "gpuready",
            "preflight",
            "--config",
            "run.yaml",
            "--trainer",
            trainer,
            "--json",
            "--for-gpu",
            f"{s['gpus']}x {card} {gb}GB",
            "--only",
            "run.memory,run.time",
            "--python",
            args.python,
            "--prices",
            "none",
        ]
        env = os.environ | {
            "DO_NOT_TRACK": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "1",
        }
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    try:
        report = json.loads(done.stdout)
    except ValueError:
        report = {"error": (done.stdout + done.stderr)[-400:]}
    checks = {check["id"]: check for check in report.get("checks", [])}
    memory, estimate, p = report.get("memory"), report.get("estimate"), {"as": trainer}
    status = checks.get("run.memory", {}).get("status")
    if memory:
        p |= {
            "total_gib": memory["total"] / GIB,
            "tensors_gib": (memory["total"] - memory["overhead"]) / GIB,
        }
    p["verdict"] = (
        {"pass": "fits", "warn": "tight", "fail": "no"}.get(status) if s["card_gb"] else None
    )
    if estimate and s["card"]:
        step = estimate["step_seconds"]
        p |= {
            "step_seconds": step,
            "step_range": [step * bound / estimate["seconds"] for bound in estimate["range"]],
        }
    notes = [
        f"{c['id']} {c['status']}: {c['detail']}"
        for c in checks.values()
        if c["status"] not in ("pass", "warn")
    ]
    return p | {"notes": notes + ([report["error"]] if "error" in report else [])}


def compare(run, p):
    m, errors = run["measured"], {}
    if "total_gib" in p:
        like = {"allocated": p["tensors_gib"], "reserved": p["total_gib"] - CONTEXT}
        errors = {
            kind: like.get(kind, p["total_gib"]) / gib - 1
            for kind, gib in m.get("memory_gib", {}).items()
        }
    # "footprint" is what the card gave up: the widest measure that the record has.
    if kind := next((k for k in ("process", "reserved", "unstated") if k in errors), None):
        errors["footprint"] = errors[kind]
    result = {key: run[key] for key in ("id", "group", "fidelity")}
    result |= {
        "source": run["source"]["repo"],
        "measured": m,
        "predicted": p,
        "memory_error": errors,
    }
    if p.get("verdict"):
        result["wrong"] = (
            ("fits" if p["verdict"] != "no" else None)
            if m["outcome"] == "oom"
            else ("does not fit" if p["verdict"] == "no" else None)
        )
    if p.get("step_seconds") and (truth := m.get("step_seconds")):
        result |= {
            "time_error": p["step_seconds"] / truth - 1,
            "time_in_range": p["step_range"][0] <= truth <= p["step_range"][1],
        }
    return result


def line(r):
    p, m = r["predicted"], r["measured"]
    text = f"{r['id']:<46} " + (f"{p['total_gib']:6.1f} GiB" if "total_gib" in p else "  no figure")
    text += "".join(
        f" | {k} {v:.1f} {r['memory_error'][k]:+.0%}"
        for k, v in m.get("memory_gib", {}).items()
        if k in r["memory_error"]
    )
    text += f" | {m['outcome']}, said {p.get('verdict')}" + (" WRONG" if r.get("wrong") else "")
    if "time_error" in r:
        text += f" | step {m['step_seconds']:.3g} s {r['time_error']:+.0%}" + (
            "" if r["time_in_range"] else " OUTSIDE"
        )
    return text + (f" | {p['notes'][0][:150]}" if "total_gib" not in p and p["notes"] else "")


def spread(errors):
    if not errors:
        return "-"
    sizes = sorted(map(abs, errors))
    return (
        f"n={len(sizes):<3} median {statistics.median(sizes):.0%}"
        f" p90 {sizes[math.ceil(0.9 * len(sizes)) - 1]:.0%}"
        f" bias {statistics.median(errors):+.0%}"
        f" lowest {min(errors):+.0%} highest {max(errors):+.0%}"
    )


def summary(results):
    """Prints the figures, and returns whether they meet the targets."""
    allocated, footprint = (
        [r["memory_error"][kind] for r in results if kind in r["memory_error"]]
        for kind in ("allocated", "footprint")
    )
    timed = [r for r in results if "time_error" in r]
    times = [r["time_error"] for r in timed]
    for name, errors in (("allocated", allocated), ("footprint", footprint), ("time", times)):
        print(f"{name:<10}", spread(errors))
    blank = sum("total_gib" not in r["predicted"] for r in results)
    fits, refused = (
        sum(r.get("wrong") == kind for r in results) for kind in ("fits", "does not fit")
    )
    inside = sum(r["time_in_range"] for r in timed)
    worst = max(map(abs, allocated), default=0)
    print(
        f"{len(results)} runs: {blank} with no figure, {fits} wrongly said to fit,"
        f" {refused} wrongly refused;"
        f" worst allocated error {worst:.0%}; {inside} of {len(timed)} times in range"
    )
    medians = all(
        statistics.median(map(abs, errors)) <= limit
        for errors, limit in ((allocated, 0.05), (footprint, 0.10), (times, 0.15))
        if errors
    )
    return (
        bool(results)
        and medians
        and not blank
        and not fits
        and refused <= 1
        and worst <= 0.15
        and inside >= 0.9 * len(timed)
    )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("python", type=os.path.abspath)
    parser.add_argument("--only", default="", help="records whose id matches")
    args = parser.parse_args()
    records = json.loads(Path(__file__).with_suffix(".json").read_text())
    results = []
    for run in records["runs"]:
        if re.search(args.only, run["id"]):
            results.append(compare(run, predict(run, records["models"], args)))
            print(line(results[-1]), flush=True)
    return int(not summary(results))


if __name__ == "__main__":
    sys.exit(main())
