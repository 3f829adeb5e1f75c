import gzip
import json
from types import SimpleNamespace

import datasets
import pytest

from anchordlm import InputError, Task, load_recipe
from anchordlm.training.documents import Corpus, Document
from anchordlm.training.rows import Passage, RowMaker, TrainingRows, by_syntax, rare, token_weights
from anchordlm.training.settings import Data

PROGRAMS = [f"def f{number}(a):\n    return a + {number}\n" for number in range(300)]


def texts(split="train", **settings):
    return [each.text for each in Corpus(Data(**{key: str(each) for key, each in settings.items()})).documents(split)]


@pytest.fixture
def rows(debug_recipe, backbone):
    def make(*changes, tasks=()):
        recipe = load_recipe(debug_recipe, ["finetune.objective=anchored", *changes])
        return TrainingRows(
            recipe.finetune,
            recipe.anchortree.decay,
            backbone.codec,
            recipe.decoding.length,
            tasks,
            recipe.data and Corpus(recipe.data),
        )

    return make


def test_responses_are_filled_with_end_tokens_and_long_ones_are_dropped(rows, backbone, caplog):
    codec, tasks = backbone.codec, [Task("a", "p", reference="zq", alternatives=("zqzqzq",))]
    (row,) = rows("decoding.length=4", tasks=tasks)
    assert row["ids"][row["start"] :][:4] == [*codec.encode("zq"), codec.end_id, codec.end_id]
    assert (row["tokens"], row["weights"]) == (3, [1, 1, 0, 0])
    assert "1 of 2 training answers don't fit" in caplog.text
    with pytest.raises(InputError, match=r"Raise decoding\.length"):
        rows("decoding.length=1", tasks=tasks).check()


@pytest.mark.parametrize(
    ("name", "marked"), [("anchortree", "whilezz"), ("keywords", "while"), ("identifiers", "zz"), ("none", "")]
)
def test_each_labeller_marks_its_tokens(rows, backbone, name, marked):
    (row,) = rows(f"finetune.labels={name}", tasks=[Task("a", "p", reference="while z: z(1)  # if")])
    chosen = [token for token, weight in zip(row["ids"][row["start"] :], row["weights"], strict=False) if weight]
    assert backbone.codec.decode(chosen).replace(" ", "") == marked


def test_rare_tokens_are_counted_in_their_row():
    assert rare(Passage([7, 8, 9], [], "", "", [7, 7, 7, 8, 8, 9]), most=2) == [0, 1, 1]


def test_a_labeller_of_ones_own(rows, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def digits(p):\n    return [p.text[a:b].isdigit() for a, b in p.offsets]\ndef short(p):\n    return [1]\n"
    )
    tasks = [Task("a", "p", reference="z=7")]
    (row,) = rows(f"finetune.labels={tmp_path}/mine.py:digits", "decoding.length=4", tasks=tasks)
    assert row["weights"] == [0, 0, 1, 0]
    with pytest.raises(InputError, match=r"returned \[1\] for 3 tokens"):
        rows(f"finetune.labels={tmp_path}/mine.py:short", tasks=tasks).check()


@pytest.mark.parametrize("length", [1, 7, 64])
def test_packing_loses_no_token_and_no_label(backbone, length):
    codec, labeller = backbone.codec, lambda passage: by_syntax(passage, 0.5, ["keyword", "identifier"])
    documents = [Document(text, "python") for text in PROGRAMS[:9]]
    packed = list(RowMaker(codec, length, labeller).from_documents(documents))
    assert {row["tokens"] for row in packed[:-1]} == {length}
    found = [pair for row in packed for pair in zip(row["ids"][1:-1], row["weights"], strict=True)]
    expected = []
    for text in PROGRAMS[:9]:
        ids, offsets = codec.encode_with_offsets(text)
        expected += [
            *zip(ids, labeller(Passage(ids, offsets, text, "python", ids)), strict=True),
            (codec.end_id, 0),
        ]
    assert found == expected


def test_labels_are_made_once_and_again_when_anything_changes(rows, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        "anchordlm.training.rows.token_weights", lambda *given: calls.append(1) or token_weights(*given)
    )
    (tmp_path / "a.py").write_text("x = 1")

    def labelled(*changes):
        calls.clear()
        assert len(rows(f"finetune.data.train={tmp_path}/a.py", *changes).dataset())
        return bool(calls)

    assert [labelled(), labelled("seed=1"), labelled("anchortree.decay=1"), labelled("decoding.length=9")] == [
        1,
        0,
        1,
        1,
    ]
    (tmp_path / "a.py").write_text("y = 1")
    assert labelled()


def test_missing_splits_are_cut_from_the_training_text_and_twins_stay_together(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"Text": text}) + "\n" for text in PROGRAMS * 2))
    parts = [texts(split, train=tmp_path / "a.jsonl") for split in ("train", "validation", "test")]
    assert all(parts) and sorted(text for part in parts for text in set(part)) == sorted(PROGRAMS)


def test_a_folder_is_split_by_name_except_for_source_files(tmp_path):
    for name in ("code/test_a.py", "code/.git/b.py", "code/c.bin", "text/train.txt", "text/dev.txt", "text/test/a.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    assert texts(train=tmp_path / "code") == ["code/test_a.py"]
    found = [texts(split, train=tmp_path / "text") for split in ("train", "validation", "test")]
    assert found == [["text/train.txt"], ["text/dev.txt"], ["text/test/a.txt"]]
    assert texts(train=tmp_path / "code", test=tmp_path / "text/dev.txt", split="test") == ["text/dev.txt"]
    with pytest.raises(InputError, match="holds out all"):
        texts(train=tmp_path / "code", test=tmp_path / "code/test_a.py")


@pytest.mark.parametrize(
    ("names", "train", "test"),
    [
        ("train/a.py test/b.py val/c.py setup.py", "train/a.py", "test/b.py"),
        ("training.txt val.txt testing.txt load.py", "training.txt", "testing.txt"),
        ("a.py train.py requirements-test.txt package.json docs/train.txt", "a.py train.py", ""),
    ],
)
def test_held_out_files_are_never_trained_on_and_stray_ones_are_ignored(tmp_path, names, train, test):
    for name in names.split():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert (texts(train=tmp_path), texts("test", train=tmp_path)) == (train.split(), test.split())


def test_no_field_is_silently_lost(tmp_path):
    records = [{"instruction": "Fix", "input": "retrun", "output": "return"}, {"instruction": "Empty", "output": None}]
    (tmp_path / "a.json").write_text(json.dumps(records))
    assert list(Corpus(Data(train=str(tmp_path))).documents("train")) == [
        Document("return", "markdown", "Fix\n\nretrun")
    ]
    (tmp_path / "a.json").write_text('{"text": "Add", "code": "a + b"}')
    with pytest.raises(InputError, match="has text and code"):
        texts(train=tmp_path)


def test_files_as_they_are_saved(tmp_path):
    (tmp_path / "a.TXT.gz").write_bytes(gzip.compress(b"\xef\xbb\xbfone\r\ntwo\r\n \r\n\r\nthree"))
    assert texts(train=tmp_path / "a.TXT.gz") == ["one\ntwo\n", "three"]
    (tmp_path / "a.csv").write_text("\ufeffMy pairs\n\nQuestion;Worked Solution\nq1;s1\n;\n")
    corpus = Corpus(Data(train=str(tmp_path / "a.csv"), fields={"response": "Worked Solution"}))
    assert list(corpus.documents("train")) == [Document("s1", "markdown", "q1")]
    with pytest.raises(InputError, match=r"line 4 has no text.*question, worked_solution.*finetune\.data\.fields"):
        texts(train=tmp_path / "a.csv")


@pytest.mark.parametrize(("size", "streams"), [(10, False), (2**31, True)])
def test_a_hub_set_keeps_its_splits_and_streams_when_large(monkeypatch, size, streams):
    splits = {name: SimpleNamespace(num_bytes=size) for name in ("train", "validation", "test")}
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *_: SimpleNamespace(hash="0", info=SimpleNamespace(splits=splits))
    )
    monkeypatch.setattr(datasets, "load_dataset", lambda *named, **how: [{"text": f"{named} {how}"}, {"text": ""}])
    assert texts("test", train="some/set", config="v1") == [
        f"('some/set', 'v1') {{'split': 'test', 'streaming': {streams}}}"
    ]
