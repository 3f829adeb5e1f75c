"""Tiny local stand-ins for the models, data sets and files that the docs name."""

import gzip
import json
import shutil
import socket
import sys
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import ByteLevelBPETokenizer, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/stored/v10/data"
HUB_MODELS = {
    "masked": [
        "answerdotai/ModernBERT-base",
        "answerdotai/ModernBERT-large",
        "FacebookAI/roberta-base",
        "FacebookAI/roberta-large",
        "distilbert/distilroberta-base",
    ],
    "llama": [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "Qwen/Qwen2.5-Coder-0.5B-Instruct",
    ],
    "gpt2": ["openai-community/gpt2", "distilbert/distilgpt2"],
    "classifier": ["distilbert/distilbert-base-uncased-finetuned-sst-2-english"],
    "llada": ["GSAI-ML/LLaDA-1.5", "GSAI-ML/LLaDA-8B-Instruct"],
}
# Files that the docs name, and the file in DATA that stands for each.
OTHER_NAMES = {
    "HumanEval.jsonl.gz": "HumanEval.jsonl",
    "HumanEvalPlus.jsonl.gz": "HumanEvalPlus.jsonl",
    "HumanEval-SingleLineInfilling.jsonl.gz": "HumanEval-SingleLineInfilling.jsonl",
    "repoqa-2024-06-23.json.gz": "repoqa.json",
    "valid.txt.gz": "corpus.txt",
    "prontoqa": "logic",
    "prosqa": "logic",
    "path/to/project": "algorithms",
}
FAULTY = {  # a record of HumanEvalFix, and a saved reply too
    "task_id": "Python/0",
    "prompt": 'def halve(x):\n    """Halve it."""\n',
    "entry_point": "halve",
    "canonical_solution": "    return x / 2\n",
    **dict.fromkeys(["buggy_solution", "solution"], "    return x / 2 + 1\n"),
    **dict.fromkeys(["test", "example_test"], "def check(halve):\n    assert halve(4) == 2\n"),
    "given_tests": ["assert halve(4) == 2"],
}
READERS_FILES = {
    "humanevalfix.jsonl.gz": json.dumps(FAULTY),
    "model_drafts/model.jsonl.gz": json.dumps(FAULTY),
    "samples.jsonl": '{"task_id": "HumanEval/0", "completion": "    return sum(x for x in xs if x > 1)"}\n' * 10,
    "gsm8k_replies.jsonl.gz": '{"task_id": "gsm8k/0", "completion": "#### 27"}\n',
    "predictions.jsonl": '{"instance_id": "me__tools-1", "model_name_or_path": "other", "model_patch": null}\n',
    "test.txt.gz": "The lamp by the wall was lit.\n" * 150,
    "commongen/train.src_alpha.txt": "lamp wall lit\nlamp the by\nwall was by\nlit was the\n",
    "commongen/train.tgt.txt": "The lamp by the wall was lit.\n" * 4,
    "commongen/dev.src_alpha.txt": "lamp was lit\nwall the lit\n",
    "commongen/dev.tgt.txt": "The lamp by the wall was lit.\n" * 2,
    "stats.py": "median = max\n",
    "test_stats.py": "import stats\ndef test_median(): assert stats.median([2]) == 2\n",
    "draft.py": "def last(items):\n<hole>\n",
}


def train_tokenizer():
    tokenizer = ByteLevelBPETokenizer()
    texts = [path.read_text().replace("\\n", "\n") for path in sorted(DATA.rglob("*.*"))]
    texts += ["She lives in Los Angeles, not in Paris."] * 20  # so that the README's anchor is one token
    special = {"pad_token": "<pad>", "eos_token": "<end>", "bos_token": "<start>", "mask_token": "<mask>"}
    tokenizer.train_from_iterator(texts, 600, special_tokens=list(special.values()), show_progress=False)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer._tokenizer, model_max_length=2048, **special)


def save_model(folder, tokenizer, auto_class, model_type, width=16, **more):
    shape = {"hidden_size": width, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "cls_token_id": 2, "sep_token_id": 1}
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
    torch.manual_seed(0)
    auto_class.from_config(AutoConfig.for_model(model_type, **shape, **tokens, **sizes, **more)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder of random models: each key of HUB_MODELS, `wide` for examples/infill_policy, and `mine`."""
    root, tokenizer = tmp_path_factory.mktemp("doc_models"), train_tokenizer()
    save_model(root / "llama", tokenizer, AutoModelForCausalLM, "llama")
    save_model(root / "gpt2", tokenizer, AutoModelForCausalLM, "gpt2")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<start> $A <end>", special_tokens=[("<start>", 2), ("<end>", 1)]
    )
    save_model(root / "masked", tokenizer, AutoModelForMaskedLM, "modernbert", initializer_range=0.4)
    save_model(root / "wide", tokenizer, AutoModelForMaskedLM, "modernbert", width=768)
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    save_model(root / "classifier", tokenizer, AutoModelForSequenceClassification, "modernbert", id2label=labels)

    # The checkpoint that `Family` describes in docs/backbones.md: a Qwen3 whose tensors have other names.
    save_model(root / "mine", tokenizer, AutoModelForCausalLM, "qwen3", num_key_value_heads=2, head_dim=8)
    weights = load_file(root / "mine/model.safetensors")
    save_file({key.replace("model.", "encoder.", 1): weights[key] for key in weights}, root / "mine/model.safetensors")

    llada = shutil.copytree(ROOT / "tests/conformance/llada", root / "llada")
    config = json.loads((llada / "config.json").read_text())
    (llada / "config.json").write_text(json.dumps(config | {"max_sequence_length": 2048}))
    (llada / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    return root


@pytest.fixture
def stand_in_hub(models, tmp_path, monkeypatch):
    """Take the hub offline, with the stand-ins in its cache. Return a function that puts a folder there by hub id."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"{host} was looked up"))

    def publish(name, folder, revision="c" * 40):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(revision)
        shutil.copytree(folder, repository / "snapshots" / revision, dirs_exist_ok=True)

    for name, kind in {"infill_policy": "wide", "repair_policy": "masked"}.items():
        example = json.loads((ROOT / "examples" / name / "anchordlm.json").read_text())
        publish(example["backbone"], models / kind, example["backbone_revision"])
        publish(example["base_model"], models / "llama", example["base_revision"])
    for kind, names in HUB_MODELS.items():
        for name in names:
            publish(name, models / kind)
    yield publish
    # These rewards keep their models by hub id, and later tests need the real ones.
    judges = {str(ROOT / "rewards/prose.py"), str(ROOT / "configs/sentiment/rewards.py")}
    for module in list(sys.modules.values()):
        if vars(module).get("__file__") in judges:
            module._load.cache_clear()


def hard_link(source, destination):
    Path(destination).hardlink_to(source)


@pytest.fixture
def folder(models, tmp_path, monkeypatch):
    """The reader's current folder, with the examples and every data file that a page takes for granted."""
    folder = shutil.copytree(DATA, tmp_path / "work")
    shutil.copytree(ROOT / "examples", folder / "examples")
    shutil.copytree(models, folder / "models", copy_function=hard_link)
    shutil.copytree(models / "masked", folder / "MODEL")
    files = dict(READERS_FILES)
    for name, source in OTHER_NAMES.items():
        if (DATA / source).is_dir():
            shutil.copytree(DATA / source, folder / name)
        else:
            files[name] = (DATA / source).read_text()
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    with (folder / "mbpp.jsonl").open("a") as file:
        for number in (13, 14, 15, 16, 605):  # `line_constraints` needs lines with a construct and a name of their own
            code = f"def f(xs):\n    return [item + {number} for item in xs if item]"
            record = {"task_id": number, "text": f"Add {number}.", "code": code, "test_list": ["assert f([]) == []"]}
            print(json.dumps(record), file=file)
    monkeypatch.chdir(folder)
    return folder
