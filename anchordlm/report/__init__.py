"""A run folder -> one HTML page, and its tables as Markdown, CSV and LaTeX. Nothing here imports torch."""
