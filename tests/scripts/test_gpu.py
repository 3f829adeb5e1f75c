import os
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from anchordlm import load_recipe

ROOT = Path(__file__).parents[2]


def gpu(*arguments, cwd=ROOT):
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.run([ROOT / "scripts/gpu", *arguments], text=True, capture_output=True, cwd=cwd, env=environment)


def test_every_gpu_recipe_is_a_part_whose_models_have_stand_ins(script):
    parts = gpu("--list").stdout.split()
    files = [path for end in ("code", "math", "writer", "24gb") for path in ROOT.glob(f"configs/*_{end}.yaml")]
    assert parts[0] == "recipe/llada15_code"
    assert {part for part in parts if part.startswith("recipe/")} == {f"recipe/{path.stem}" for path in files}
    models = {section.model for recipe in map(load_recipe, files) for section in (recipe.backbone, recipe.policy)}
    assert models == script("benchmarks.stand_ins").MODELS.keys()


@pytest.mark.parametrize("arguments", [["nothing"], ["--nothing"], ["--out"]])
def test_a_mistake_is_named(arguments):
    result = gpu(*arguments)
    assert result.returncode == 2 and arguments[0] in result.stderr


def test_figures_are_added_to_one_file_and_a_failed_part_stops_no_other(tmp_path):
    (tmp_path / "figures.txt").write_text("earlier\n")
    result = gpu("--cpu", "--out", "figures.txt", "sampler/llada-8b/exact", "gemma", "--", "--nothing", cwd=tmp_path)
    figures = (tmp_path / "figures.txt").read_text()
    assert result.returncode == 1 and figures == f"earlier\n{result.stdout}"
    assert "== sampler/llada-8b/exact failed" in figures and "16 rows on cpu" in figures and "== gemma took" in figures


def test_lists_of_packages_are_read_in_each_form(script):
    listing = "# a note\ntorch==2.11.0+cu130\nPyYAML   6.0.2\n------- ---\nhf_xet @ file:///x\n-e .\nnumpy\n"
    expected = {"torch": "2.11.0", "pyyaml": "6.0.2", "hf-xet": None, "numpy": None}
    assert script("pack").read_packages(listing) == expected


def test_the_pack_has_only_what_is_absent_or_too_old(script, tmp_path, monkeypatch):
    pytest.importorskip("uv")
    for name in ("absent", "old", "fitting", "indirect"):
        for release in (1, 2):
            with ZipFile(tmp_path / f"{name}-{release}-py3-none-any.whl", "w") as wheel:
                needs = "Requires-Dist: indirect\n" if name == "absent" else ""
                metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {release}\n{needs}"
                wheel.writestr(f"{name}-{release}.dist-info/METADATA", metadata)
    needs = ["torch", "unknown", "absent", "old>=2", "fitting"]
    (tmp_path / "pyproject.toml").write_text(
        f"project = {{name = 'a', version = '1', dependencies = {needs}}}\n"
        f"tool.uv.pip = {{no-index = true, find-links = ['{tmp_path}']}}"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pack := script("pack"), "ROOT", tmp_path)
    installed = {"old": "1", "fitting": "1", "unknown": None, "unrelated": "1"}
    assert pack.missing(installed, "3.12", "x86_64") == ["absent==2", "indirect==2", "old==2"]
