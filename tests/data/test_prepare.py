import csv
import gzip
import io
import json
import random

import pyarrow
import pyarrow.parquet
import pytest

from gpuready.data import read_json
from gpuready.data.split import Splitter
from standins.project import chat, read_lines, turns, write_lines

PAIRS = [("Two and three?", "5"), ("When, then?", "2024-01-05"), ('Say "é";\nplease', " NA")]
FLAT = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in FLAT)


def table(delimiter=",", header=("prompt", "completion")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *PAIRS])
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


@pytest.fixture
def prepare(gpuready, tmp_path):
    def run(name, content, *flags):
        if isinstance(content, list):
            write_lines(tmp_path / name, content)
        else:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return gpuready("prepare", "--json", "--source", name, "--out", "out", *flags)

    return run


@pytest.fixture
def rows(tmp_path):
    return lambda: (
        read_lines(tmp_path / "out/train.jsonl") + read_lines(tmp_path / "out/eval.jsonl")
    )


FILES = {
    "plain.jsonl": JSONL,
    "windows.jsonl": ("\n" + JSONL + "\n").replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "lines.json": JSONL,
    "array.jsonl": json.dumps(FLAT),
    "pretty.json": json.dumps(FLAT, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=2) for row in FLAT),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "plain.csv": table(),
    "semicolons.csv": "sep=;\n" + table(";"),
    "titled.csv": "Export, March\n,\n" + table(header=(" Prompt", "COMPLETION")) + ",\n",
    "excel.txt": table("\t").encode("utf-16"),
    "plain.parquet": parquet(FLAT),
    "packed.parquet.gz": gzip.compress(parquet(FLAT), mtime=0),
    "alpaca.json": json.dumps([{"instruction": p, "input": "", "output": c} for p, c in PAIRS]),
    "openai.jsonl": [
        {"Messages": [{"Role": m["role"].upper(), "content": m["content"]} for m in turns(*p)]}
        for p in PAIRS
    ],
    "sharegpt.jsonl": [
        {"conversations": [{"from": "human", "value": p}, {"from": "GPT", "value": c}]}
        for p, c in PAIRS
    ],
    "lists.jsonl": [turns(*pair) for pair in PAIRS],
    "chats.parquet": parquet([{"messages": turns(*pair)} for pair in PAIRS]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(prepare, rows, name):
    assert prepare(name, FILES[name]).json["read"] == 3
    assert sorted(rows(), key=str) == sorted(
        ({"messages": turns(*pair)} for pair in PAIRS), key=str
    )


def test_an_array_is_read_across_buffer_edges_with_true_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(read_json, "_CHUNK", 23)
    records = [{"text": 'é\\"]' * n, "n": [n, None, -1.5e3]} for n in range(30)]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=1))
    assert [(r.line, r.value) for r in read_json.read_json(tmp_path / "a.json")] == [
        (2 + 8 * n, r) for n, r in enumerate(records)
    ]


def test_tab_separated_text_may_hold_stray_quotes(prepare, rows):
    prepare("a.tsv", 'prompt\tcompletion\n"Hi," he said\t5" disk\n')
    assert rows() == [{"messages": turns('"Hi," he said', '5" disk')}]


def test_columns_map_anything_else(prepare, rows):
    text = "Mr,Ref,kind\nask,say,x\n"
    assert "--columns" in prepare("a.csv", text).json["fix"]
    assert (
        prepare("a.csv", text, "--columns", "prompt=mr,completion=reff").json["fix"]
        == "did you mean ref?"
    )
    prepare("a.csv", text, "--columns", "prompt=MR,completion=ref,category=kind")
    assert rows() == [{"messages": turns("ask", "say"), "category": "x"}]


def test_tool_calls_come_out_alike_from_both_layouts(prepare, rows):
    tool, call = {"name": "rain", "parameters": {}}, {"name": "rain", "arguments": {"in": "Oslo"}}
    speakers = {
        "human": "Rain?",
        "function_call": json.dumps(call),
        "observation": "no",
        "gpt": "No.",
    }
    sharegpt = {
        "conversations": [{"from": f, "value": v} for f, v in speakers.items()],
        "tools": json.dumps([tool]),
    }
    as_text = {"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}
    messages = [
        *turns("Rain?"),
        {"role": "assistant", "tool_calls": [as_text]},
        {"role": "tool", "content": "no"},
    ]
    openai = {
        "messages": [*messages, turns("", "No.")[1]],
        "tools": [{"type": "function", "function": tool}],
    }
    assert prepare("a.jsonl", [sharegpt, openai]).json["duplicates"] == 1
    assert (rows()[0]["messages"][1]["tool_calls"][0]["function"], rows()[0]["tools"]) == (
        call,
        openai["tools"],
    )


def test_alpacas_input_system_and_history_are_kept_with_the_labels(prepare, rows):
    labels = {"category": "c", "provenance": "model-written", "expected": "allow"}
    prepare(
        "a.jsonl",
        [
            {
                "instruction": "Do",
                "input": "it",
                "output": 7,
                "system": "S",
                "history": [["a", "b"]],
                **labels,
            }
        ],
    )
    assert rows() == [
        {
            "messages": [{"role": "system", "content": "S"}, *turns("a", "b", "Do\n\nit", "7")],
            **labels,
        }
    ]


def test_nothing_vanishes(prepare, rows, tmp_path):
    records = [
        "{broken",
        *map(chat, range(50)),
        chat(3),
        {"messages": turns("unanswered")},
        {"other": 1},
    ]
    refused = prepare("a.jsonl", records)
    assert (refused.code, (tmp_path / "out/train.jsonl").exists()) == (1, False)
    assert "a.jsonl:1: not valid JSON" in refused.json["error"]
    counts = prepare("a.jsonl", records, "--max-rejected", "0.1").json
    assert [counts[key] for key in ("read", "train", "eval", "duplicates", "rejected")] == [
        54,
        40,
        10,
        1,
        3,
    ]
    rejected = read_lines(tmp_path / "out/rejected.jsonl")
    assert [(entry["file"], entry["line"]) for entry in rejected] == [
        ("a.jsonl", n) for n in (1, 53, 54)
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", parquet([{"input_ids": [1, 2]}]), "already tokenized"),
        ("a.parquet", parquet(FLAT)[:-9], "Parquet file is damaged"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "gzip data is damaged"),
        ("a.json", json.dumps(FLAT, indent=1)[:-9], "a.json:12: not valid JSON"),
        ("a.json", "[" * 100_000, "nested more than 64"),
        ("a.jsonl", '{"a":' * 70 + "1" + "}" * 70, "nested more than 64"),
        ("a.jsonl", '{"a": "' + "x" * 16_000_000, "larger than 16,000,000"),
        ("a.jsonl", '{"prompt": "a", "completion": 1.10}', "is a number, not text"),
        ("a.jsonl", "", "no records"),
        ("a.csv", table().encode("cp1252"), "a.csv:4: byte 0xe9 is not UTF-8"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\ne,f\n', "a.csv:3: the quoting is broken"),
        ("a.csv", "prompt,completion\nwell, hello,b\n", "needs quotes"),
        ("a.csv", "prompt,completion,Prompt\na,b,c\n", "two columns are named prompt"),
        ("a.csv", b"PK\x03\x04", "spreadsheet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_input_names_its_cause(prepare, name, content, message):
    result = prepare(name, content)
    assert result.code == 1
    assert message in result.json["error"]


def test_folders_and_globs_never_read_our_own_output(gpuready, tmp_path):
    for number, name in enumerate(("a.jsonl", "deep/b.JSONL", ".hidden/c.jsonl", "notes.md")):
        write_lines(tmp_path / "raw" / name, [chat(number)])
    assert (
        gpuready("prepare", "--json", "--source", "raw/*.jsonl", "--source", "raw/a.jsonl").json[
            "read"
        ]
        == 1
    )
    again = [
        gpuready("prepare", "--json", "--source", "raw", "--out", "raw/out").json for _ in range(2)
    ]
    assert [(result["read"], result["unchanged"]) for result in again] == [(2, False), (2, True)]
    assert "no data file matches" in gpuready("prepare", "--source", "rawr").err


def test_a_users_own_files_are_never_overwritten(prepare, gpuready, tmp_path):
    write_lines(tmp_path / "out/train.jsonl", [chat(1)])
    assert "someone else" in prepare("a.jsonl", FLAT).json["error"]
    assert (
        "where the output goes"
        in gpuready("prepare", "--source", "out/train.jsonl", "--out", "out", "--force").err
    )
    assert read_lines(tmp_path / "out/train.jsonl") == [chat(1)]
    assert prepare("a.jsonl", FLAT, "--force").code == 0


def test_ctrl_c_leaves_the_earlier_output_whole(prepare, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    prepare("a.jsonl", FLAT)
    before = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    monkeypatch.setattr(Splitter, "eval_rows", interrupt)
    assert prepare("a.jsonl", FLAT[:2]).code == 130
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == before


def held_out(rows, seed=0):
    splitter = Splitter(0.2, seed)
    for row in rows:
        splitter.add(row)
    return {
        json.dumps(row) for row, chosen in zip(rows, splitter.eval_rows(), strict=True) if chosen
    }


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_grouped_balanced_and_stable(seed):
    chance = random.Random(seed)
    prompts = [(f"prompt {n}", chance.choice("aaabbc")) for n in range(600)]
    rows = [
        {"messages": turns(p, str(k)), "category": c}
        for p, c in prompts
        for k in range(chance.randint(1, 3))
    ]
    chosen = held_out(rows, seed)
    sides = {(row["messages"][0]["content"], json.dumps(row) in chosen) for row in rows}
    assert len(sides) == len(prompts)
    for category in "abc":
        members = [json.dumps(row) in chosen for row in rows if row["category"] == category]
        assert abs(sum(members) - 0.2 * len(members)) <= 3
    assert held_out(chance.sample(rows, len(rows)), seed) == chosen != held_out(rows, seed + 1)
    earlier = rows[: len(rows) * 9 // 10]
    moved = held_out(earlier, seed) ^ (chosen & set(map(json.dumps, earlier)))
    assert len(moved) < 0.03 * len(earlier)


def test_many_tiny_categories_still_give_the_share():
    assert 160 < len(held_out([chat(n, category=str(n)) for n in range(1000)])) < 240
