from anchordlm.evaluation.gathering import _remove_exports
from anchordlm.utils.storage import write_text, write_versioned


def test_only_the_exports_that_the_results_list_are_removed(tmp_path):
    ours, theirs = ["samples/a-0123ab.jsonl", "predictions/a.jsonl"], ["samples/mine-202401.jsonl", "notes.jsonl"]
    for name in (*ours, *theirs):
        write_text(tmp_path / name, "")
    row = {"backbone": "b", "arm": "none", "tasks": 1, "success_rate": 0}
    unjudged = {"backbone": "c", "arm": "none", "resolved": 0, "unresolved": 0, "unjudged": 1, "predictions": ours[1:]}
    results = {"rows": [row | {"samples": ours[0]}, row | {"samples": theirs[1]}], "unjudged": [unjudged]}
    write_versioned(tmp_path / "results.json", "results", results)
    _remove_exports(tmp_path)
    assert [name for name in (*ours, *theirs) if (tmp_path / name).exists()] == theirs
