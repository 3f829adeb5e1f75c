"""A run that a release began on any env is still the same run. Never write v10/fingerprints.json again.

Commit d7e4cdb ran `train-backbone` once for each entry of that file. The runs' cards differed only in the `env`,
`tasks` and `verifiers` that it lists, and v10/card.json is the rest. No run can use the env swebench, so it is absent.
"""

import json
import shutil
from pathlib import Path

import pytest

from anchordlm import InputError, load_recipe, train_backbone

HERE = Path(__file__).parent
FINGERPRINTS = json.loads((HERE / "v10/fingerprints.json").read_text())


def repeat_the_command(run, env, tasks, verifiers):
    """Lay out a finished run whose card holds these fingerprints, and give its recipe to `train_backbone` again."""
    card = json.loads((HERE / "v10/card.json").read_text().replace("/tmp/stored", str(HERE)))
    card |= {"recipe": card["recipe"] | {"env": env}, "tasks": tasks, "verifiers": verifiers}
    shutil.copytree(HERE / "v9/backbone", run / "backbone")
    (run / "anchordlm.json").write_text(json.dumps(card))
    (run / "recipe.yaml").write_text(json.dumps(card["recipe"]))
    return train_backbone(load_recipe(run / "recipe.yaml"), run)


@pytest.fixture(autouse=True)
def beside_the_data(monkeypatch):
    monkeypatch.chdir(HERE / "v10")


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_a_stored_card_still_names_the_same_run(name, tmp_path, no_weights):
    assert repeat_the_command(tmp_path, **FINGERPRINTS[name]) == tmp_path / "backbone"


@pytest.mark.parametrize("field", ["tasks", "verifiers"])
def test_a_card_with_another_fingerprint_is_refused(field, tmp_path):
    with pytest.raises(InputError, match="another run"):
        repeat_the_command(tmp_path, **FINGERPRINTS["prosqa"] | {field: FINGERPRINTS["repoqa"][field]})
