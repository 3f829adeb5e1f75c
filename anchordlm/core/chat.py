"""Prompts as chat messages."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from anchordlm.utils.errors import InputError, suggest

Messages = list[dict[str, str]]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat(Messages):
    """A checked list of messages. It is hashable, as a prompt that is a string is, so don't change it."""

    def __init__(self, messages: Iterable[Any]) -> None:
        super().__init__(map(_check_message, messages))
        if not any(message["role"] == "user" for message in self):
            raise InputError('A chat needs a message from the user, as in [{"role": "user", "content": "Hello"}].')

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True, default=str))


def _check_message(message: Any) -> dict[str, str]:
    if not isinstance(message, Mapping) or not {"role", "content"} <= message.keys():
        raise InputError(f'A message must look like {{"role": "user", "content": "Hello"}}, not {message!r:.80}.')
    role, content = str(message["role"]).strip().lower(), message["content"]
    if role not in _ROLES:
        raise InputError(f"A message has the unknown role '{role}'. {suggest(role, _ROLES)}")
    if isinstance(content, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    if not isinstance(content, str):
        raise InputError(f"A message's content must be text, not {content!r:.80}.")
    others = {key: value for key, value in message.items() if value is not None}  # Parquet fills gaps with nulls
    return others | {"role": role, "content": content}


def as_messages(prompt: str | Messages) -> Messages:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)


def as_text(prompt: str | Messages) -> str:
    """Join the messages' contents with blank lines, for a model that has no chat template."""
    return "\n\n".join(message["content"] for message in as_messages(prompt))


def transcript(prompt: str | Messages) -> str:
    """Write a chat for a person to read, with each message after its role."""
    return prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def append_line(prompt: str | Messages, line: str) -> str | Messages:
    """Add a line at the end of the text, or of the user's last message."""
    if isinstance(prompt, str):
        return f"{prompt}\n{line}"
    last = max(at for at, message in enumerate(prompt) if message["role"] == "user")
    return Chat([*prompt[:last], prompt[last] | {"content": f"{prompt[last]['content']}\n{line}"}, *prompt[last + 1 :]])


def with_system_prompt(prompt: str | Messages, system: str) -> Chat:
    """Return the prompt as a chat that opens with this system prompt. A chat that has a different one is refused."""
    messages = as_messages(prompt)
    if messages[0]["role"] != "system":
        return Chat([{"role": "system", "content": system}, *messages])
    if messages[0]["content"].strip() != system.strip():
        raise InputError(f"The chat has a system prompt, and {system!r:.60} is given as another. Keep one of the two.")
    return Chat(messages)


def apply_template(tokenizer: Any, prompt: str | Messages) -> list[int]:
    """Return a chat's token ids, up to the reply. A last message from the assistant is the start of that reply."""
    messages = as_messages(prompt)
    prefill = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not prefill, "continue_final_message": prefill, "enable_thinking": False}
    if len(messages) > 1:
        fix = "Put that text in the user's message."
        try:
            rendered = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template raises whatever its author chose
            raise InputError(f"The model's chat template refuses these messages: {error}. {fix}") from error
        if any(message["role"] == "system" and message["content"].strip() not in rendered for message in messages):
            raise InputError(f"The model's chat template leaves out the system prompt. {fix}")
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)
