from anchordlm.evaluation.gathering import _remove_exports
from anchordlm.utils.storage import write_text, write_versioned


def test_only_the_exports_that_the_results_list_are_removed(tmp_path):
    ours, theirs = ["samples/a-0123ab.jsonl", "predictions/a.jsonl"], ["samples/mine-202401.jsonl", "notes.jsonl"]
    for name in (*ours, *theirs):
        write_text(tmp_path / name, "")
    results = {"rows": [{"samples": ours[0]}, {"samples": theirs[1]}], "unjudged": [{"predictions": ours[1:]}]}
    write_versioned(tmp_path / "results.json", "results", results)
    _remove_exports(tmp_path)
    assert [name for name in (*ours, *theirs) if (tmp_path / name).exists()] == theirs
