"""Text from users and models is always shown as text, never read as markup."""

from rich.text import Text

from anchordlm.utils.text import visible


def plain(text: str, style: str = "") -> Text:
    """With control characters spelled out, so that a model can't send escape codes to the terminal."""
    return Text(visible(text), style=style)
