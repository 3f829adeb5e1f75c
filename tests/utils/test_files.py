"""The reader of data files keeps a cell's own spaces, and refuses damaged and oversized files."""

import gzip
import json
import tracemalloc

import pytest

from anchordlm import InputError, load_env
from anchordlm.utils.files import read_rows


@pytest.mark.parametrize(
    ("table", "completion"),
    [
        ("task_id,completion\n1,    return x\n", "    return x"),
        ("task_id,completion\n1, x\n", "x"),
        ("task_id,   completion\n1,         x\n", "x"),
    ],
)
def test_an_indent_is_kept_and_padding_is_not(table, completion, tmp_path):
    (tmp_path / "samples.csv").write_text(table)
    assert next(read_rows(str(tmp_path / "samples.csv"), ["task_id"])).fields["completion"] == completion


@pytest.mark.parametrize("name", ["tasks.jsonl", "tasks.csv", "tasks.jsonl.gz"])
def test_a_line_past_the_limit_is_refused_without_being_held(name, tmp_path):
    line = b"x" * 40_000_000
    (tmp_path / name).write_bytes(gzip.compress(line, 1) if name.endswith(".gz") else line)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="holds over 30,000,000 characters"):
            list(read_rows(str(tmp_path / name), limit=30_000_000))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_a_damaged_gz_file_is_named(tmp_path):
    packed = gzip.compress("".join(json.dumps({"prompt": f"q{n}", "answer": n}) + "\n" for n in range(999)).encode())
    for damaged in (packed[:200], packed[:10] + b"\xff" * 9 + packed[19:], b"not packed"):
        (tmp_path / "t.jsonl.gz").write_bytes(damaged)
        with pytest.raises(InputError, match=r"Can't read .*t\.jsonl\.gz: \w"):
            load_env("math", data=str(tmp_path / "t.jsonl.gz"))
