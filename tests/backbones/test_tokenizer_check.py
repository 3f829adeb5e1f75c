"""A tokenizer that isn't its model's is refused before any weights load, and a real checkpoint's quirks are not."""

import json
import shutil
from pathlib import Path

import pytest

from anchordlm import InputError
from anchordlm.backbones.spec import describe
from anchordlm.causal_lm.local import describe_causal_lm

CONFORMANCE = Path(__file__).parents[1] / "conformance"
READERS = {"modernbert": describe, "llama": describe_causal_lm}
ORDINARY_IDS = {f"{role}_token_id": 100 for role in ("bos", "eos", "pad", "cls", "sep")}


def with_config(source, folder, changes):
    shutil.copytree(source, folder / "model")
    config = folder / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return str(folder / "model")


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 200}, r"ids up to \d+, and the model has embeddings for 200"),
        ({"vocab_size": 32000}, r"it has \d+ tokens, and the model has embeddings for 32,000"),
        (ORDINARY_IDS, "bos_token_id=100, which is no special token"),
        ({"mask_token_id": 100}, "mask token has the id 2, and config.json has mask_token_id=100"),
    ],
)
def test_another_models_tokenizer_is_refused(model_folder, tmp_path, kind, changes, message):
    with pytest.raises(InputError, match=f"isn't this model's: .*{message}.* Put the tokenizer files"):
        READERS[kind](with_config(model_folder(kind), tmp_path, changes))


def test_a_familys_checkpoint_is_checked_too(tmp_path):
    with pytest.raises(InputError, match="it has 128 tokens, and the model has embeddings for 152,064"):
        describe(with_config(CONFORMANCE / "dream", tmp_path, {"vocab_size": 152064}))


@pytest.mark.parametrize(
    "changes",
    [
        {"vocab_size": 1024},  # a padded head
        {"eos_token_id": [100, 1], "bos_token_id": 101},  # some ids differ, and others agree
        dict.fromkeys(ORDINARY_IDS, 50256) | {"pad_token_id": None},  # left over from a model with a larger vocabulary
    ],
)
def test_the_quirks_of_real_configs_pass(model_folder, tmp_path, changes):
    tokenizer, _ = describe_causal_lm(with_config(model_folder("llama"), tmp_path, changes))
    assert tokenizer.eos_token_id == 1
