"""One of a recipe's rewards: find it, build it, call it and check what it returns."""

import asyncio
import inspect
import math
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import cache, partial
from numbers import Real
from typing import Any

import numpy as np
from pydantic import Field

from anchordlm.core.task import Task
from anchordlm.rewards.conventions import CONVENTIONS, Convention, RewardInput, find_convention
from anchordlm.utils.digests import code_digest
from anchordlm.utils.errors import InputError, RewardError, suggest
from anchordlm.utils.plugins import code_of, find_function
from anchordlm.utils.validation import Settings, validate

RewardValues = dict[str, float | None]  # a reward under its name, and each number in its dict result under NAME/KEY


class RewardSettings(Settings):
    """A list of rewards, whose weighted sum is a rollout's reward. One with no options can be given by its name alone.

    Each reward is also logged by itself, and has its own mean, interval and paired test in the results.
    """

    name: str
    """A built-in reward, an installed entry point, or your own as `file.py:function` or `module:function`."""
    weight: float = 1.0
    """Its weight in the sum. With 0 it is only measured."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the function, or for the class or factory that builds it. A value that starts with `./` or
    `../` is a path from the recipe's folder.
    """
    label: str | None = Field(default=None, min_length=1)
    """Its name in logs and results, by default the function's name. Set it to use one function twice."""


RewardLike = RewardSettings | str | Callable[..., Any] | Mapping[str, Any]


class Reward:
    """A reward function in any of the conventions, plain or async.

    A class, or a function that returns the reward function, is called once with the options to build it.
    """

    def __init__(self, given: RewardLike) -> None:
        fields = dict(given) if isinstance(given, RewardSettings | Mapping) else {"name": given}
        source = fields.get("name")
        if callable(source):
            plain = getattr(source, "func", source)
            fields["name"] = getattr(plain, "__name__", type(plain).__name__)
        self.settings = settings = validate(RewardSettings, fields, "rewards.")
        self.source: Callable[..., Any] = source if callable(source) else find_function("reward", settings.name)
        self.code = code_digest(source) if callable(source) else code_of(settings.name)  # a digest of its source
        self.name, self.weight = settings.label or settings.name.rpartition(":")[2], settings.weight
        self._function: Callable[..., Any] | None = None
        self._convention: Convention | None = None  # a factory's is unknown until it has been called
        try:
            signature = _signature(self.source)
        except (TypeError, ValueError):
            raise self._signature_error() from None
        if isinstance(self.source, type):
            self._convention = self._convention_of(self.source)
            self._check_options(signature)
        elif convention := find_convention(signature):
            self._check_options(signature, convention.positional_count, takes_columns=not convention.positional_count)
            self._function = partial(self.source, **settings.options)
            self._convention = self._convention_of(self._function)
        elif _may_be_factory(signature, settings.options):
            try:
                self._check_options(signature)
            except InputError as error:
                raise InputError(f"{error} If it is the reward function itself, it must take {CONVENTIONS}.") from None
        else:
            raise self._signature_error()

    def _signature_error(self) -> RewardError:
        return RewardError(f"The reward '{self.settings.name}' must take {CONVENTIONS}.")

    def _convention_of(self, function: Any) -> Convention:
        with suppress(TypeError, ValueError, KeyError):  # it isn't callable
            if convention := find_convention(_call_signature(function)):
                return convention
        raise self._signature_error()

    def _check_options(self, signature: inspect.Signature, skipped: int = 0, takes_columns: bool = False) -> None:
        """Refuse options that don't fit a signature, whose first `skipped` parameters aren't options."""
        bind = signature.bind_partial if takes_columns else signature.bind  # `check` looks for the columns
        try:
            bind(*[None] * skipped, **self.settings.options)
        except TypeError as error:
            known = list(signature.parameters)[skipped:]
            unknown = [key for key in self.settings.options if key not in known]
            hint = suggest(unknown[0], known) if unknown and known else f"It takes: {', '.join(known) or 'none'}."
            raise InputError(f"The options of the reward '{self.name}' don't fit it: {error}. {hint}") from None

    @property
    def function(self) -> Callable[..., Any]:
        """The function to call. It is built on first use, so that its models load only once all input is checked."""
        if self._function is None:
            try:
                self._function = self.source(**self.settings.options)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise RewardError(f"Building the reward '{self.name}' raised {cause}") from error
        return self._function

    @property
    def convention(self) -> Convention:
        if self._convention is None:
            self._convention = self._convention_of(self.function)
        return self._convention

    def check(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks that lack a column which the function takes. This doesn't build the reward."""
        if self._convention is None:
            return
        try:
            for task in tasks:
                self._convention.check(task)
        except RewardError as error:
            raise RewardError(f"The reward '{self.name}' {error}") from None

    def start(self, responses: Sequence[RewardInput], state: Any) -> Callable[[], list[RewardValues]]:
        """Call the reward, and return a function that waits for its values. An async one runs in the meantime."""
        convention = self.convention
        self.check([response.task for response in responses])
        if convention.needs_token_ids and any(response.token_ids is None for response in responses):
            raise RewardError(
                f"The reward '{self.name}' takes completion_ids, but these texts have no token ids: an endpoint wrote "
                "them, or an earlier release saved them. Leave out that reward or that model, or choose another --out."
            )
        batches = [responses] if convention.is_batched else [[response] for response in responses]
        calls = [(batch, self._call(batch, state)) for batch in batches]
        return lambda: [values for batch, call in calls for values in self._values(batch, call, state)]

    def _call(self, batch: Sequence[RewardInput], state: Any) -> Future[Any]:
        """Call the reward on a batch, and return a future. That of a plain function is done already."""
        function, call = self.function, Future[Any]()
        try:
            result = self.convention.call(function, batch, state)
        except (Exception, SystemExit) as error:
            raise self._failure(batch, error, state) from error
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
        call.set_result(result)
        return call

    def _result(self, batch: Sequence[RewardInput], call: Future[Any], state: Any) -> Any:
        try:
            return call.result()
        except Exception as error:
            raise self._failure(batch, error, state) from error

    def _failure(self, batch: Sequence[RewardInput], error: BaseException, state: Any) -> RewardError:
        """Return the error to raise for a failed call. A batch is retried one response at a time, to name the task."""
        where = f"task {batch[0].task.task_id}, text {batch[0].text!r:.200}"
        if len(batch) > 1:
            where = f"a batch that starts with {where}"
            for response in batch:
                try:
                    self._result([response], self._call([response], state), state)
                except RewardError as alone:
                    if type(alone.__cause__) is type(error):  # and not a function that needs a whole group
                        return alone
        return RewardError(
            f"The reward '{self.name}' raised {type(error).__name__}: {error} ({where}). "
            "Fix the reward function and rerun to resume."
        )

    def _values(self, batch: Sequence[RewardInput], call: Future[Any], state: Any) -> list[RewardValues]:
        results = self._result(batch, call, state)
        if not self.convention.is_batched:
            results = [results]
        elif getattr(results, "ndim", 0):  # an array or a tensor
            results = list(results)
        if not isinstance(results, list | tuple) or len(results) != len(batch):
            raise RewardError(
                f"The reward '{self.name}' returned {results!r:.80} for {len(batch)} rollouts, starting with task "
                f"{batch[0].task.task_id}. Return a list with a value for each."
            )
        return [self._read_result(result, response) for result, response in zip(results, batch, strict=True)]

    def _read_result(self, result: Any, response: RewardInput) -> RewardValues:
        """Check one result. A dict's `score` is the reward, its other numbers are measured, and the rest is kept."""
        parts = dict(result) if isinstance(result, Mapping) else {"score": result}
        score = _unwrap_tensor(parts.pop("score", result))
        if self.convention.may_abstain and isinstance(score, float) and math.isnan(score):
            score = None
        if score is not None and not _is_finite(score):
            raise RewardError(
                f"The reward '{self.name}' returned {result!r:.80} on task {response.task.task_id}. "
                "Return a finite number, or a dict with one as its 'score'."
            )
        values: RewardValues = {self.name: None if score is None else float(score)}
        for key, part in parts.items():
            if _is_finite(number := _unwrap_tensor(part)):
                values[f"{self.name}/{key}"] = float(number)
            elif response.extras is not None:
                response.extras[f"{self.name}/{key}"] = part
        return values


def _unwrap_tensor(value: Any) -> Any:
    """Return the number in a tensor or array of one item, and any other value as it is."""
    return value.item() if getattr(value, "shape", None) in ((), (1,)) else value


def _is_finite(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and math.isfinite(value)


def _may_be_factory(signature: inspect.Signature, options: Mapping[str, Any]) -> bool:
    """Return whether a function that fits no convention could return one that does, as TRL's `get_...` do."""
    needs_nothing = all(each.default is not each.empty for each in signature.parameters.values())
    return bool(options) or needs_nothing or "Callable" in str(signature.return_annotation)


def _call_signature(function: Any) -> inspect.Signature:
    """Return the signature of a function or, for a class, of its instances."""
    if isinstance(function, type):
        methods = {name: method for base in reversed(function.__mro__) for name, method in vars(base).items()}
        function = partial(methods["forward" if "_call_impl" in methods else "__call__"], None)  # torch's has `forward`
    return _signature(function)


def _signature(function: Any) -> inspect.Signature:
    """Return a function's signature, or that of the reward inside a decorator that takes only `*args, **kwargs`.

    If the decorator doesn't use `functools.wraps`, the reward is found in its closure.
    """
    signature = inspect.signature(function)
    kinds = [each.kind for each in signature.parameters.values()]
    plain = inspect.unwrap(getattr(function, "func", function))
    if kinds != [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD] or not inspect.isfunction(plain):
        return signature
    held = inspect.getclosurevars(plain).nonlocals.values()
    functions = (each for each in held if inspect.isroutine(each) and hasattr(each, "__code__"))
    wrapped = [_signature(each) for each in functions if each is not plain]
    return next(filter(find_convention, wrapped), wrapped[0] if wrapped else signature)


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # it would stop the loop, and leave its caller waiting
        raise RuntimeError(f"it called exit({error.code!r})") from error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop of all async rewards, which runs in its own thread.

    There is one, since an HTTP client stays bound to its first loop. The caller's won't do, since a notebook's is busy.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="anchordlm-rewards", daemon=True).start()
    return loop
