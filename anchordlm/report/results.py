# TEMPORARY: use ResultsView.of(load_results(folder)), and score_text and interval_text of report/formatting.py
from typing import Any

from anchordlm.evaluation import results
from anchordlm.report.formatting import interval_text, score_text
from anchordlm.report.view import ResultsView


class Row(results.Row):
    in_words, span = score_text, interval_text


class Validation(results.Validation):
    def get(self, name: str, default: str) -> str:
        return getattr(self, name)


class Results(ResultsView):
    rows: list[Row] = []  # type: ignore[assignment]  # noqa: RUF012
    validation: Validation = Validation()


def normalise(fields: dict[str, Any]) -> Results:
    return Results.of(results.Results.from_dict(fields))
