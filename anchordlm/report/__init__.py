"""Turn a run's folder into one HTML page, and its tables into Markdown, CSV and LaTeX. Nothing here imports torch."""
