"""HTML for a notebook's output. Styles are inline, since notebooks drop style sheets from output they don't trust."""

from html import escape

from anchordlm.utils.logging import visible


def as_text(text: str) -> str:
    """Escape a user's or a model's text. Each $ gets its own element, since MathJax matches none across elements."""
    return escape(visible(text)).replace("$", "<span>$</span>")


def output(*parts: str) -> str:
    """Wrap a whole output, with the classes that tell MathJax 2 and its later versions to skip it."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def paragraph(html: str, style: str = "") -> str:
    return f'<div style="margin:.4em 0;max-width:52em;{style}">{html}</div>'
