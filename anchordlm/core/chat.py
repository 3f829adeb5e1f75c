"""Prompts as chat messages."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from anchordlm.utils.errors import InputError, suggest

Messages = list[dict[str, str]]
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Chat(Messages):
    """Checked messages. It equals the plain list, and can be hashed as a string can, so don't change it."""

    def __init__(self, messages: Iterable[Any]) -> None:
        super().__init__(map(_message, messages))
        if not any(message["role"] == "user" for message in self):
            raise InputError('A chat needs a message from the user, as in [{"role": "user", "content": "Hello"}].')

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(json.dumps(self, sort_keys=True, default=str))


def _message(message: Any) -> dict[str, str]:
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
    """For a model with no chat template: the contents, with a blank line between them."""
    return "\n\n".join(message["content"] for message in as_messages(prompt))


def transcript(prompt: str | Messages) -> str:
    """For a reader: each message after its role."""
    return prompt if isinstance(prompt, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in prompt)


def with_line(prompt: str | Messages, line: str) -> str | Messages:
    """The line goes at the end of the text, or of the user's last message."""
    if isinstance(prompt, str):
        return f"{prompt}\n{line}"
    last = max(at for at, message in enumerate(prompt) if message["role"] == "user")
    return Chat([*prompt[:last], prompt[last] | {"content": f"{prompt[last]['content']}\n{line}"}, *prompt[last + 1 :]])


def apply_template(tokenizer: Any, prompt: str | Messages) -> list[int]:
    """Token ids, up to where the reply begins. A last message from the assistant is the start of the reply."""
    messages = as_messages(prompt)
    is_begun = messages[-1]["role"] == "assistant"
    options = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun, "enable_thinking": False}
    if len(messages) > 1:
        fix = "Put that text in the user's message."
        try:
            rendered = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # a template raises whatever its author chose
            raise InputError(f"The model's chat template refuses these messages: {error}. {fix}") from error
        if any(message["role"] == "system" and message["content"].strip() not in rendered for message in messages):
            raise InputError(f"The model's chat template leaves out the system prompt. {fix}")
    return tokenizer.apply_chat_template(messages, return_dict=False, **options)
