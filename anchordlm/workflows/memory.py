"""A recipe's memory on one GPU, estimated from its models' configs."""

from anchordlm.backbones import scratch
from anchordlm.backbones.settings import SCRATCH
from anchordlm.backbones.sizing import FULL_BATCH, HEAD_BYTES, bytes_per_token, weight_counts
from anchordlm.core.task import Splits
from anchordlm.policy.card import load_kind
from anchordlm.training.estimators import count_views, find_estimator
from anchordlm.training.settings import Reinforce
from anchordlm.utils.devices import DTYPES
from anchordlm.utils.hub import read_model_files
from anchordlm.workflows.preflight import Prepared

_QUANTIZED_BYTES = {"4bit": 0.5625, "8bit": 1}  # 4 bits, and a float32 scale for each 64 weights
_TRAINED_BYTES = 16  # a float32 weight, its gradient and AdamW's two moments
_KEPT_FOR_BACKWARD = 3  # a layer keeps about this many times its working memory
_RUNTIME = 2**30  # CUDA's own


def estimate_memory(prepared: Prepared, splits: Splits) -> dict[str, int]:
    """Bytes by part, for one process. Rollouts and updates take turns, but the allocator keeps what each took."""
    recipe, codec, config = prepared.recipe, prepared.checkpoint.codec, prepared.checkpoint.config
    text = config.get_text_config()
    settings, is_decoder = recipe.backbone, prepared.checkpoint.family is not None
    width = DTYPES[settings.dtype].itemsize if settings.dtype in DTYPES else 2
    weights, linear = weight_counts(config, not is_decoder)
    canvases = [codec.canvas(codec.prompt(task), recipe.decoding.length) for task in splits.train]
    longest = max([prepared.longest_row, *(canvas.size for canvas in canvases)])
    memory = {"backbone": (weights - linear) * width + linear * _QUANTIZED_BYTES.get(settings.quantize or "", width)}
    added = recipe.finetune.denoiser_layers if recipe.finetune else 0
    is_coupled = bool(recipe.finetune and recipe.finetune.coupling == "logits")  # then every token has logits twice
    for stage in recipe.tunings.values():
        layers = text.num_hidden_layers + added
        kept = _KEPT_FOR_BACKWARD * bytes_per_token(config, 2, False, True)
        kept = kept + 2 * layers * text.hidden_size if stage.activation_checkpointing else kept * layers
        trained = linear // text.num_hidden_layers * added + is_coupled * text.vocab_size * text.hidden_size
        kept += is_coupled * 4 * text.vocab_size
        trained += 2 * stage.lora.rank * linear // text.hidden_size if stage.lora else weights
        tokens = stage.batch_size // stage.accumulation * longest
        name = "finetuning (before FSDP divides it)" if getattr(stage, "fsdp", False) else "finetuning"
        if isinstance(stage, Reinforce):  # the views of each rollout, and a reference a quarter the optimizer's size
            tokens, trained = (
                tokens * count_views(find_estimator(stage.estimator)),
                trained + trained // 4 * bool(stage.beta),
            )
        memory[name] = max(memory.get(name, 0), trained * _TRAINED_BYTES + tokens * (kept + 12 * text.vocab_size))
    if policy := recipe.policy:
        each = bytes_per_token(config, width, bool(recipe.decoding.cache or codec.block), is_decoder)
        rows = settings.batch_size or min(recipe.grpo.batch_size, max(1, FULL_BATCH["cuda"] // longest))
        memory["rollouts"] = rows * longest * each + min(HEAD_BYTES, 24 * rows * longest * text.vocab_size)
    if policy and policy.is_scorer:  # the scorer itself is tiny, and its causal LM only guesses
        if policy.model != SCRATCH:
            memory["policy"] = 2 * weight_counts(read_model_files(policy.model)[0], masked_lm=False)[0]
    elif policy:
        is_new = policy.model == SCRATCH
        config = (
            scratch.decoder_config("llama", policy.size, codec.tokenizer)
            if is_new
            else read_model_files(policy.model)[0]
        )
        weights = weight_counts(config, masked_lm=False)[0]
        tokens = max(canvas.size - canvas.length for canvas in canvases) + load_kind(policy).token_budget("", 0)
        kept = config.num_hidden_layers * _KEPT_FOR_BACKWARD * bytes_per_token(config, 2, False, True)
        rows, examples = (stage.batch_size // stage.accumulation for stage in (recipe.grpo, recipe.warm_start))
        updating = tokens * max(rows * kept, examples * (kept + 12 * config.vocab_size))
        memory["policy"] = weights * (2 if policy.lora else _TRAINED_BYTES) + updating
    return {name: int(size) for name, size in {**memory, "runtime": _RUNTIME}.items()}
