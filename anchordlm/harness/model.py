"""Answer the harness's requests with our sampler and our likelihood bound."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM, CacheHook
from lm_eval.api.registry import register_model
from lm_eval.utils import simple_parse_args_string, warning_once

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.loading import load_backbone
from anchordlm.core.canvas import Anchor, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import TEXT, Task
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.diffusion import TrainingRow
from anchordlm.evaluation.measures import estimate_nats
from anchordlm.harness.inputs import Continuation, Layout, ModelArgs, policy_prompt, write_chat
from anchordlm.policy.base import Policy
from anchordlm.policy.loading import load_policy
from anchordlm.policy.reviser.policy import ReviserPolicy
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils import distributed
from anchordlm.utils.devices import float32_on_cpu, pick_device, pick_dtype
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import model_identity
from anchordlm.utils.logging import bar, log

_CHUNK = 64  # likelihood requests, or a reviser's, between two saves to the harness's cache
_GREEDY = Decoding(**Decoding().model_dump())  # every key is set, so none comes from the backbone's recommendation


@register_model("anchordlm")
class HarnessModel(LM):
    """The model `anchordlm` of lm-evaluation-harness: a backbone, with or without a policy.

    **Generation.** `model_args` overrides the task's settings, which override the policy's and then the backbone's.
    A task's `max_gen_toks` is the canvas's `length`, so time grows with it however short the answer is. The chat
    template is used only with `--apply_chat_template`, so give that flag for a policy that was trained with one.
    Composers are refused, because requests have no constraints.

    **Likelihood.** It is LLaDA's Monte Carlo estimate of a lower bound, and a policy plays no part. The harness's
    standard errors leave out its noise. A continuation of one token is exact. Perplexities are upper bounds, so they
    don't compare evenly with a left-to-right model's. Block models and DiffusionGemma can only generate.

    It has not been run on a GPU, on real weights or on the harness's own tasks.

    Other Parameters:
        pretrained (str): The backbone's hub id or folder. The default is the policy's backbone.
        policy (str): A policy's folder, its run's folder or a hub id.
        draws (int): The random masks for each likelihood. The default is 128.
        max_length (int): The most tokens in a prompt and its continuation. The default is the backbone's context, or at
            most 2,048 for perplexity.
        truncate (bool): Whether to cut the start of a longer prompt instead of refusing it.
        **settings (Any): Any key of a recipe's `decoding`, and any of its `backbone` except `model` and `size`.
    """

    def __init__(self, **model_args: Any) -> None:
        super().__init__()
        self._args = args = ModelArgs(model_args)
        self._layout = Layout(args.spec.codec, args.max_length, args.truncate)
        self._seed = torch.initial_seed()  # the harness has set it from --seed
        self._decodings: set[Decoding] = set()
        self.tokenizer = args.spec.codec.tokenizer
        distributed.start(args.device)
        self._device, self._world_size = pick_device(args.device), distributed.size()
        self._rank = distributed.rank()

    @classmethod
    def create_from_arg_obj(cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None) -> Self:
        """Build the model. The harness's flags always give a device and a batch size, and model_args override them."""
        return cls(**{key: each for key, each in (additional_config or {}).items() if each is not None} | arg_dict)

    @classmethod
    def create_from_arg_string(cls, arg_string: str, additional_config: dict[str, Any] | None = None) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """Refuse a cache that another model has filled, since the harness keys it by the requests alone."""
        identity = self._args.identity()
        if cache_hook.dbdict is not None and cache_hook.dbdict.setdefault("anchordlm", identity) != identity:
            raise InputError("The cache of --use_cache holds results of other weights or model_args. Name a new path.")
        super().set_cache_hook(cache_hook)

    @cached_property
    def engine(self) -> RolloutEngine:
        settings = self._args.backbone
        options = settings.model_dump(include={"dtype", "compile", "cuda_graphs"}) | settings.options
        backbone = load_backbone(settings.model, self.device, revision=self._args.spec.revision, **options)
        return RolloutEngine(backbone, _GREEDY, batch_size=self._args.batch_size)

    @property
    def backbone(self) -> Backbone:
        return self.engine.backbone

    @cached_property
    def policy(self) -> Policy | None:
        folder, backbone = self._args.policy, self._args.backbone
        with float32_on_cpu(backbone.dtype == "float32"):
            return load_policy(folder, self.device, backbone=backbone.model) if folder else None

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Fill each canvas up to its first end token, and cut the text at the first stop string."""
        groups, stops, rows, seeds = defaultdict(list), [], list[Any](), []
        seen: Counter[tuple[int | None, str]] = Counter()
        for index, request in enumerate(requests):
            context, kwargs = request.args
            decoding, until = self._args.generation(kwargs)
            groups[decoding].append(index)
            stops.append(until)
            rows.append(
                (self._layout.prompt if self._args.revises else self._layout.response)(context, decoding.length)
            )
            key = request.doc_id, context
            seen[key] += 1  # a task's repeats come as equal requests, and each needs its own seed
            seeds.append(derive_seed(self._seed, key, seen[key]))
        self._decodings |= groups.keys()

        texts = [""] * len(requests)
        with bar("generating", len(requests)) as progress:
            for decoding, group in groups.items():
                engine = replace(self.engine, decoding=decoding)
                own, noise = [rows[index] for index in group], [seeds[index] for index in group]
                if self._args.revises:
                    batches = self._revised(engine, own, noise)
                else:
                    anchors = self._anchors(engine, [requests[index].args[0] for index in group])
                    batches = engine.stream(own, anchors, noise)
                for batch in batches:
                    for row, rollout in batch.items():
                        index = group[row]
                        texts[index] = _until_stop(rollout.text, stops[index])
                        self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                    progress.update(len(batch))
        return texts

    def _revised(self, engine: RolloutEngine, prompts: list[Any], seeds: list[int]) -> Iterator[dict[int, Rollout]]:
        """Have the reviser answer from the backbone's own drafts. A task's id decides its noise."""
        assert isinstance(self.policy, ReviserPolicy)
        language = self.policy.settings.language or TEXT
        tasks = [Task(str(seed), prompt, language=language) for prompt, seed in zip(prompts, seeds, strict=True)]
        for start in range(0, len(tasks), _CHUNK):
            batch = engine.run(tasks[start : start + _CHUNK], 0, engine.policy_proposer(self.policy))
            yield dict(enumerate(batch.rollouts, start))

    def _anchors(self, engine: RolloutEngine, contexts: list[str]) -> list[tuple[Anchor, ...]]:
        proposer = replace(engine, limits=self.policy.card.limits).policy_proposer(self.policy) if self.policy else None
        anchors = [proposal.anchors for proposal in engine.propose(list(map(policy_prompt, contexts)), proposer)]
        if proposer and (unsteered := anchors.count(())):
            log.warning("The policy gives no anchor, or an invalid one, to %d of %d prompts.", unsteered, len(anchors))
        return anchors

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Return a lower bound on each likelihood, and whether greedy denoising, a token a step, writes the text."""
        self._check_likelihood()
        rows = [self._layout.continuation(*request.args) for request in requests]
        results: list[tuple[float, bool]] = []
        with bar("likelihood", len(rows)) as progress:
            for start in range(0, len(rows), _CHUNK):
                chunk = rows[start : start + _CHUNK]
                results += zip(self._bounds(chunk), self._are_greedy(chunk), strict=True)
                for request, result in zip(requests[start : len(results)], results[start:], strict=True):
                    self.cache_hook.add_partial("loglikelihood", request.args, result)
                progress.update(len(chunk))
        return results

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        self._check_likelihood()
        results = []
        with bar("likelihood", len(requests)) as progress:
            for request in requests:
                results.append(sum(self._bounds(self._layout.document(*request.args)), 0.0))
                self.cache_hook.add_partial("loglikelihood_rolling", request.args, results[-1])
                progress.update()
        return results

    def _check_likelihood(self) -> None:
        if not diffusion_of(self._args.spec.codec).has_likelihood_bound:
            raise InputError(
                "The likelihood bound needs masks and full attention, and this backbone attends in blocks. Use tasks "
                "that generate, such as mmlu_generative in place of mmlu."
            )
        if self._args.policy:
            warning_once(log, "A policy steers only generation. Likelihoods are the backbone's own.")

    def _bounds(self, rows: Sequence[Continuation]) -> list[float]:
        """Estimate each likelihood bound. One token has only one mask, so one draw is exact. An empty text gets 0."""
        groups = defaultdict(list)
        for row in dict.fromkeys(row for row in rows if row.ids):
            groups[self._args.draws if len(row.ids) > 1 else 1].append(row)
        bounds: dict[Continuation, float] = {}
        for draws, group in groups.items():
            nats = estimate_nats(self.backbone, list(map(_as_row, group)), draws)
            bounds |= {row: -fmean(each) for row, each in zip(group, nats, strict=True)}
        return [bounds[row] if row.ids else 0.0 for row in rows]

    def _are_greedy(self, rows: Sequence[Continuation]) -> list[bool]:
        canvases = [row.canvas for row in rows if row.ids]
        rollouts = iter(replace(self.engine, stop_early=False).denoise(canvases, [()] * len(canvases), 0))
        return [not row.ids or tuple(next(rollouts).token_ids) == row.ids for row in rows]

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        self.chat_template()  # raises if there is none
        return write_chat(chat_history, add_generation_prompt)

    def chat_template(self, chat_template: bool | str = True) -> str:
        if not self.tokenizer.chat_template:
            raise InputError(
                f"'{self._args.backbone.model}' has no chat template in use. Leave out --apply_chat_template, or "
                "add chat=true to model_args if its tokenizer has one."
            )
        if isinstance(chat_template, str):
            raise InputError(f"Only the backbone's own template is used. Drop '{chat_template}' after the flag.")
        return self.tokenizer.get_chat_template()

    @property
    def tokenizer_name(self) -> str:
        """The name of the harness's cache of templated requests. Ours hold no template, so all backbones share it."""
        return "anchordlm"

    def get_model_info(self) -> dict[str, Any]:
        """Return what the harness records under `config` in its results."""
        args = self._args
        identity = model_identity(args.spec.weights, args.spec.revision)
        info = {"backbone": args.backbone.model, "identity": identity, "truncate": args.truncate}
        info["dtype"] = str(pick_dtype(self.device, args.backbone.dtype, args.spec.config))
        decodings = [decoding.model_dump() for decoding in sorted(self._decodings, key=repr)]
        return {"anchordlm": info | {"device": str(self.device), "draws": args.draws, "decodings": decodings}}

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.stack(distributed.gather(tensor.cpu()))

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any]:
        return distributed.gather(obj)

    def barrier(self) -> None:
        distributed.gather(None)


def _until_stop(text: str, stops: Sequence[str]) -> str:
    return text[: min((text.find(stop) for stop in stops if stop in text), default=None)]


def _as_row(continuation: Continuation) -> TrainingRow:
    canvas, ids = continuation
    return TrainingRow(
        ids=[*canvas.before, *ids, *canvas.after], start=len(canvas.before), tokens=len(ids), weights=[0.0] * len(ids)
    )
