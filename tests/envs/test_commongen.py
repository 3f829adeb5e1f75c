import json
from collections import Counter

import pytest

from anchordlm import Hole, InputError, load_env, rewards

TRAIN = {
    "dog catch frisbee": "A dog is catching a frisbee.",
    "sit bench man": "a man sat on a bench",
    "kid room dance": "-",
}
DEV = [("kid room dance", "The kid danced in the room."), ("dance kid room", "Kids dance in a room, happily.")]


@pytest.fixture
def folder(tmp_path):
    for split, pairs in (("train", TRAIN.items()), ("dev", DEV)):
        for name, lines in zip(("src_alpha", "tgt"), zip(*pairs, strict=True), strict=True):
            (tmp_path / f"commongen.{split}.{name}.txt").write_text("\n".join(lines) + "\n")
    return tmp_path


def test_the_dev_set_is_the_test_set_and_alone_has_references(folder):
    splits = load_env("commongen", data=str(folder))
    (task,) = splits.test
    assert task.shown == Hole("Use the words dance, kid, room.\nPhoto caption:", ".", (6, 11))
    assert task.metadata["references"] == [sentence for _, sentence in DEV]
    assert [each.task_id for each in (*splits.validation, *splits.train)] == [
        "commongen/catch_dog_frisbee",
        "commongen/bench_man_sit",
    ]
    for each in (*splits.train, *splits.validation):
        assert not (each.solutions or each.metadata or each.columns)
    assert rewards.constraints(task, [], "") == 0  # the words in the prompt don't count
    assert rewards.constraints(task, [], " A kid is dancing in a ballroom") == 2 / 3
    assert load_env("commongen", data=str(folder), hole=False).test[0].shown.endswith("words dance, kid, room.")


def test_the_hubs_columns_and_windows_files_give_the_same_tasks(folder, tmp_path_factory):
    expected, other = load_env("commongen", data=str(folder)), tmp_path_factory.mktemp("rows")
    for split, pairs in (("train", TRAIN.items()), ("validation", DEV), ("test", [("sun rise hill", "")])):
        rows = [json.dumps({"concepts": words.split(), "target": sentence}) for words, sentence in pairs]
        (other / f"{split}.jsonl").write_text("\n".join(rows))
    assert load_env("commongen", data=str(other)) == expected
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n") + b"\r\n")
    (folder / "commongen.test.src_alpha.txt").write_text("sun rise hill\n")
    assert load_env("commongen", data=str(folder)) == expected
    assert load_env("commongen", data=str(folder / "commongen.dev.src_alpha.txt")).test == expected.test


def test_an_accent_that_is_saved_apart_from_its_letter_stays_in_its_word(tmp_path):
    (tmp_path / "dev.csv").write_text("concepts,target\ncafe\u0301s sit,We sit in cafés.\n", encoding="utf-8")
    (task,) = load_env("commongen", data=str(tmp_path / "dev.csv")).test
    assert [each.value for each in task.constraints] == ["cafés", "sit"]


def test_files_that_do_not_pair_up_are_refused(folder):
    (folder / "commongen.dev.tgt.txt").write_text("One sentence.\n")
    with pytest.raises(InputError, match=r"has 2 lines, and commongen\.dev\.tgt\.txt has 1"):
        load_env("commongen", data=str(folder))
    (folder / "commongen.dev.tgt.txt").unlink()
    with pytest.raises(InputError, match=r"Can't read .*dev\.tgt"):
        load_env("commongen", data=str(folder))


def test_the_published_references_hold_their_words_by_our_inflections(public_data):
    splits = load_env("commongen", data=str(public_data / "commongen"))
    met = [rewards.constraints(task, [], text) == 1 for task in splits.test for text in task.metadata["references"]]
    assert (len(splits.test), len(met)) == (991, 4018) and sum(met) > 0.99 * len(met)
    assert Counter(len(task.constraints) for task in splits.validation) == {3: 100, 4: 50, 5: 50}
