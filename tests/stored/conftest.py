import shutil
from pathlib import Path

import pytest


@pytest.fixture
def stored_copy(tmp_path):
    """A folder with copies of v9 and v10, whose recipes' paths are changed as a user would after moving them."""
    for name in ("v9", "v10"):
        shutil.copytree(Path(__file__).parent / name, tmp_path / name)
    for recipe in tmp_path.rglob("recipe.yaml"):
        recipe.write_text(recipe.read_text().replace("/tmp/stored", str(tmp_path)))
    return tmp_path
