"""Records from files, before any layout is known."""

import gzip
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from gpuready.data.readers import read_raw_records, read_records
from gpuready.data.record import BadFile
from standins.project import turns


@pytest.fixture
def read(tmp_path):
    def run(name, content, reader=read_records):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [record.error or record.value for record in reader(tmp_path / name)]

    return run


def cells(records):
    return [tuple(record.values())[:2] for record in records]


def test_raw_records_keep_their_names_and_nulls(read):
    assert read("a.csv", "Ask,Say\n a,\n\nb,c\n", read_raw_records) == [
        {"Ask": " a", "Say": None},
        {"Ask": "b", "Say": "c"},
    ]
    assert read("a.txt", "a\n\nb", read_raw_records) == [{"text": text} for text in ("a", "", "b")]


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_padding_goes_and_json_columns_are_decoded(tmp_path, kind):
    as_json = pyarrow.array(['{"x": null}', "[1]"], pyarrow.json_())
    pairs = pyarrow.array([[("k", 1)], None], pyarrow.map_(pyarrow.string(), pyarrow.int8()))
    table = pyarrow.table({"s": [[{"a": 1}], [{"b": 2}]], "j": as_json, "m": pairs})
    path = tmp_path / f"a.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(table, path)
    else:
        with pyarrow.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    assert [record.value for record in read_records(path)] == [
        {"s": [{"a": 1}], "j": {"x": None}, "m": {"k": 1}},
        {"s": [{"b": 2}], "j": [1], "m": None},
    ]
    assert next(read_raw_records(path)).value["s"] == [{"a": 1, "b": None}]


def test_gzipped_parquet_is_not_expanded_in_memory(tmp_path):
    table = pyarrow.table({"text": [f"{n:01000}" for n in range(20_000)]})
    with gzip.open(tmp_path / "a.parquet.gz", "wb", compresslevel=1) as file:
        pyarrow.parquet.write_table(table, file, row_group_size=500, compression="none")
    tracemalloc.start()
    count = sum(1 for _ in read_records(tmp_path / "a.parquet.gz"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (count, peak < table.nbytes / 4) == (20_000, True)


@pytest.mark.parametrize("ending", ["\n", " \n", "\t\r\n\n", "\n\ufeff", "\n  "])
def test_lines_of_message_lists_stay_lists(read, ending):
    chats = [turns("a", "b" * 1_100_000), turns("c", "d")]
    assert read("a.jsonl", ending.join(map(json.dumps, chats))) == chats
    assert (
        read("b.jsonl", "[" + f",{ending.strip(chr(0xFEFF))}".join(map(json.dumps, chats)) + "]")
        == chats
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('"opens\ta\nb\tc\n15"\td\n', [('"opens', "a"), ("b", "c"), ('15"', "d")]),
        ('a\t"opens\n\nb\t15"\n', [("a", '"opens'), ("b", '15"')]),
        ('a\t"two\nlines"\n', [("a", "two\nlines")]),
        ('a\t"if x:\n\treturn"\n', [("a", "if x:\n\treturn")]),
    ],
)
def test_quotes_in_a_tsv_never_merge_rows(read, body, expected):
    assert cells(read("a.tsv", f"prompt\tcompletion\n{body}")) == expected


@pytest.mark.parametrize(
    ("text", "completion"),
    [
        ('prompt,completion,"notes, misc"\na,    b,c\n', "    b"),
        ("prompt,completion, notes\na, b,c\n", " b"),
        ("prompt, completion\na,     b\n", "    b"),
        ('prompt, completion\na,  "b,   c"\n', "b,   c"),
        ("prompt,  completion\na,       b\n", "b"),
    ],
)
def test_only_the_headers_own_padding_is_taken_from_cells(read, text, completion):
    assert cells(read("a.csv", text)) == [("a", completion)]


def test_a_windows_1252_table_is_refused_whole(read):
    text = "prompt,completion\n" + "a,b\n" * 500 + "café,c\n"
    with pytest.raises(BadFile, match=r"a.csv:502: byte 0xe9.*\nfix: save the file as UTF-8"):
        read("a.csv", text.encode("cp1252"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_unicode_encoding_reads_alike(read, encoding):
    assert cells(read("a.csv", "\ufeffprompt,completion\n語,é\n".encode(encoding))) == [("語", "é")]
