"""The site's build refuses broken links and missing descriptions, and its reference lists what the code has."""

import logging
import re
import shutil
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort
from pydantic import BaseModel

import anchordlm
from anchordlm.evaluation.arms import ARMS
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe

ROOT = Path(__file__).parents[2]


def build_site(folder, **pages):
    """Build with the project's own configuration, over these pages and any that the folder has."""
    for name, text in ({"README.md": "", "CHANGELOG.md": "", "docs/index.md": "# Home"} | pages).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    config = load_config(str(ROOT / "mkdocs.yml"), docs_dir=str(folder / "docs"), site_dir=str(folder / "site"))
    config.nav = None
    build(config)
    return folder / "site"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The build is strict, so this fails if anything in the reference has no description."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copytree(ROOT / "docs", folder / "docs")
    return build_site(folder, **{"docs/index.md": (ROOT / "docs/index.md").read_text()})


def keys_of(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return {name for key, field in annotation.model_fields.items() for name in (key, *keys_of(field.annotation))}
    return {name for inner in getattr(annotation, "__args__", ()) for name in keys_of(inner)}


def test_every_key_has_an_entry(site):
    entries = re.findall(r"<dt><code>(?:\w+\.)*(\w+)</code>", (site / "reference/recipe_keys.html").read_text())
    assert set(entries) == keys_of(Recipe) | keys_of(Comparison)
    assert entries.count("warmup_share") == 1


@pytest.mark.parametrize(
    ("page", "anchors"),
    [
        ("commands", ["train", "train-backbone", "probe-ancestry"]),
        ("recipe_keys", ["grpo", "decoding", "finetune.data", "stages", "comparisons"]),
        ("envs", ["text", "repair"]),
        ("rewards", ["success"]),
        ("arms", list(ARMS)),
        ("policies", ["writer", "reviser", "guesses", "edit-words"]),
        ("families", ["llada", "causal", "diffusion_gemma"]),
        ("results", ["Row", "statistics"]),
        ("python", [f"anchordlm.{name}" for name in anchordlm.__all__]),
    ],
)
def test_each_page_has_its_anchors_and_loads_nothing_from_other_hosts(site, page, anchors):
    html = (site / f"reference/{page}.html").read_text()
    assert [anchor for anchor in anchors if f'id="{anchor}"' not in html] == []
    assert not re.search(r'<(script|link|img)\b[^>]*"(https?:)?//', html)
    assert "<blockquote>" not in html  # which an example's >>> would become, outside a code block


def test_missing_descriptions_are_named(tmp_path, monkeypatch, caplog):
    hook = load_config(str(ROOT / "mkdocs.yml")).hooks["scripts/docs_reference.py"]
    described = hook._member_docs
    monkeypatch.setattr(hook, "_member_docs", lambda owner: described(owner) | {"snap": "", "test_share": ""})
    monkeypatch.setattr(hook, "docstring", lambda path: iter([""]))
    directives = "<!-- generate: recipe_keys -->\n<!-- generate: envs -->"
    with pytest.raises(Abort), caplog.at_level(logging.WARNING):
        build_site(tmp_path, **{"docs/reference/python.md": directives})
    for what in ("The key decoding.snap", "The option test_share of text", "anchordlm.train, in python.md,"):
        assert f"{what} has no description" in caplog.text


def test_links_that_are_written_for_the_repository_lead_to_the_sites_pages(tmp_path):
    pages = {
        "LICENSE": "",
        "CHANGELOG.md": "# Changes\n[The start](docs/index.md#home), [the licence](LICENSE), `[code](docs/index.md)`",
        "docs/index.md": "# Home\n[What is `new`](../CHANGELOG.md#changes)",
    }
    site = build_site(tmp_path, **pages)
    changes = (site / "project/changelog.html").read_text()
    assert '<a href="../index.html#home">The start</a>, the licence, <code>[code](docs/index.md)</code>' in changes
    assert '<a href="project/changelog.html#changes">What is' in (site / "index.html").read_text()


@pytest.mark.parametrize(
    ("page", "link"),
    [
        ("docs/other.md", "gone.md"),
        ("docs/other.md", "index.md#gone"),
        ("docs/other.md", "../configs/gone.yaml"),
        ("README.md", "index.md"),
        ("README.md", "scripts/gone"),
        ("CHANGELOG.md", "docs/index.md#gone"),
    ],
)
def test_a_broken_link_fails_the_build(tmp_path, caplog, page, link):
    with pytest.raises(Abort):
        build_site(tmp_path, **{page: f"[a link]({link})"})
    assert link.removeprefix("docs/") in caplog.text
