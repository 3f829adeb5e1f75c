import csv
import io
from html import escape

import pytest
from markdown_it import MarkdownIt

from anchordlm.report import tables
from anchordlm.report.exports import as_csv, as_latex, as_markdown
from anchordlm.report.records import normalise
from anchordlm.report.tables import Table, main_table
from anchordlm.report.wording import short_names


def one_cell(text):
    return Table("t", [text], [[text]], [False])


def test_the_main_table_has_the_base_rows_and_no_empty_column(row):
    rows = [
        row("none", 0.5, success_interval=[0.4, 0.6], seconds=None),
        row("policy", 0.468, p_value=0.25, forward_passes=float("nan")),
        row("none", 0.1, setting="steps=2"),
    ]
    table = main_table({"rows": rows})
    assert table.headings == ["arm", "tasks", "success %", "95% CI", "change", "p (Holm)"]
    assert table.rows == [
        ["none", "100", "50.0", "40.0 to 60.0", "", ""],
        ["policy", "100", "46.8", "", "-3.2", "0.25"],
    ]
    assert table.numeric == [False, True, True, True, True, True]


def test_transfer_leaves_a_gap_where_a_policy_was_not_run(row):
    rows = [
        row("none", 0.5),
        row("policy", 0.7, policy="p", p_value=0.001),
        row("none", 0.2, backbone="c"),
        row("policy", 0.1, backbone="c", policy="q", p_value=0.5),
    ]
    assert tables.transfer(normalise({"rows": rows})).rows == [
        ["b", "50.0", "70.0 (+20.0*)", ""],
        ["c", "20.0", "", "10.0 (-10.0)"],
    ]
    assert not tables.transfer(normalise({"rows": rows[:2]})).rows


@pytest.mark.parametrize("passed", [{}, {"passed": 120}])
def test_causes_add_up_to_the_failures(row, passed):
    fields = row("none", 0.5, pass_rate=0.6, seeds=2, statuses={"timeout": 80, **passed})
    assert tables.causes(normalise({"rows": [fields]}).rows[0]) == pytest.approx(
        {"timeout": 0.4, "constraint broken": 0.1}
    )


def test_paths_are_shortened_unless_they_would_be_alike():
    names = ["/runs/a/backbone", "/x/same/model", "/y/same/model", "org/name"]
    assert list(short_names(names).values()) == ["a/backbone", *names[1:3], "name"]


@pytest.mark.parametrize("text", ["</script>", "a|b", "a\\|b", "*a* _b_ c_d __e__", "[a](b) `c` ~~d~~", "$x_1$ &amp;"])
def test_markdown_renders_as_the_text(text):
    html = MarkdownIt().enable(["table", "strikethrough"]).render(as_markdown(one_cell(text)))
    assert f"<td>{escape(text)}</td>" in html


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "-inf"])
def test_csv_disarms_formulas(text):
    assert list(csv.reader(io.StringIO(as_csv(one_cell(text))))) == [["'" + text]] * 2


@pytest.mark.parametrize("text", ["-3.2", "+81.2", "9.4e-148", 'a,"b"'])
def test_csv_keeps_numbers_and_plain_text(text):
    assert list(csv.reader(io.StringIO(as_csv(one_cell(text))))) == [[text]] * 2


def test_latex_escapes_its_specials():
    escaped = r"{[}\$x\_1\$ \& 50\% \textbackslash{}input\{a\} -{}-b \textasciicircum{}\#\textbar{} \\"
    assert escaped in as_latex(one_cell(r"[$x_1$ & 50% \input{a} --b ^#|")).splitlines()
