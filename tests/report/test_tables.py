import csv
import io
import re
import shutil
import subprocess
from html import escape
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from anchordlm.report import tables
from anchordlm.report.table_formats import as_csv, as_latex, as_markdown, split_columns
from anchordlm.report.tables import Table
from anchordlm.report.view import short_names


def one_cell(text):
    return Table("t", [text], [[text]], [False])


def test_the_main_table_has_the_base_rows_and_no_empty_column(row, view_of):
    rows = [
        row("none", 0.5, success_interval=[0.4, 0.6], seconds=None),
        row("policy", 0.468, p_value=0.25, forward_passes=float("nan")),
        row("none", 0.1, setting="steps=2"),
    ]
    table = tables.results(view_of(rows=rows))
    assert table.headings == ["arm", "tasks", "success %", "95% CI", "change", "p (Holm)"]
    assert table.rows == [
        ["none", "100", "50.0", "40.0 to 60.0", "", ""],
        ["policy", "100", "46.8", "", "-3.2", "0.25"],
    ]
    assert table.numeric == [False, True, True, True, True, True]


def test_a_sweep_has_the_recipes_setting_and_one_baseline(sweep_results, view_of):
    table = tables.sweeps(view_of(**sweep_results))
    assert table.headings[4:] == ["success %", "change", "p (Holm)", "gain at setting", "p of gain (Holm)"]
    assert len(table.rows) == 12
    assert [row[1:3] + row[4:] for row in table.rows[:4]] == [
        ["recipe's own", "none", "10.0", "", "", "", ""],
        ["recipe's own", "policy", "60.0", "+50.0", "0.02", "+50.0", "0.02"],
        ["steps=16", "none", "40.0", "+30.0", "0.01", "", ""],
        ["steps=16", "policy", "90.0", "+80.0", "", "+50.0", "0.02"],
    ]


def test_transfer_leaves_a_gap_where_a_policy_was_not_run(row, view_of):
    rows = [
        row("none", 0.5),
        row("policy", 0.7, policy="p", p_value=0.001),
        row("none", 0.2, backbone="c"),
        row("policy", 0.1, backbone="c", policy="q", p_value=0.5),
    ]
    assert tables.transfer(view_of(rows=rows)).rows == [
        ["b", "50.0", "70.0 (+20.0*)", ""],
        ["c", "20.0", "", "10.0 (-10.0)"],
    ]
    assert not tables.transfer(view_of(rows=rows[:2])).rows


@pytest.mark.parametrize("passed", [{}, {"passed": 120}])
def test_causes_add_up_to_the_failures(row, passed, view_of):
    fields = row("none", 0.5, pass_rate=0.6, seeds=2, statuses={"timeout": 80, **passed})
    assert view_of(rows=[fields]).rows[0].failure_shares == pytest.approx({"timeout": 0.4, "constraint broken": 0.1})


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
    texts = ["[$x_1$ & 50%", r"\input{a} --b ^#|"]
    escaped = r"{[}\$x\_1\$ \& 50\% & \textbackslash{}input\{a\} -{}-b \textasciicircum{}\#\textbar{} \\"
    assert escaped in as_latex(Table("t", ["a", "b"], [texts], [False, False])).splitlines()


@pytest.mark.parametrize(
    ("cell", "typeset"),
    [
        ("1.8e-132", r"$1.8{\times}10^{-132}$"),
        ("1e-05", "$10^{-5}$"),
        ("<0.001", "${<}$0.001"),
        ("-2.5e+04", r"$-2.5{\times}10^{4}$"),
        ("0.057", "0.057"),
        ("1.0 to 3.9", "1.0--3.9"),
        ("-0.2 to -0.1", "$-$0.2 to $-$0.1"),
    ],
)
def test_latex_typesets_numbers_but_not_names(cell, typeset):
    assert rf"1e-05 & {typeset} \\" in as_latex(Table("t", ["a", "b"], [["1e-05", cell]], [False, True])).splitlines()


def test_a_wide_table_is_cut_into_parts_that_repeat_its_names():
    numbers = [f"{n}.000" for n in range(30)]
    cut = split_columns(Table("t", ["arm", *numbers], [["none", *numbers]], [False] + [True] * 30), 40)
    assert len(cut) > 1 and all(part.table.rows[0][0] == "none" and sum(part.widths) < 40 for part in cut)
    assert [cell for part in cut for cell in part.table.rows[0][1:]] == numbers


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex on the PATH")
@pytest.mark.parametrize("points", [10, 11, 12])
def test_latex_tables_fit_an_article(tmp_path, seeds_run, sweep_run, wide_run, points):
    marks = [character * 80 for character in '!"#$%&()*+,-./:<=>?@[\\]^_`{|}~MWmi0']
    (tmp_path / "marks.tex").write_text(as_latex(Table("t", marks[:5], [[mark] * 5 for mark in marks], [False] * 5)))
    files = [
        tmp_path / "marks.tex",
        *(path for run in (seeds_run, sweep_run, wide_run) for path in run.glob("*/*.tex")),
    ]
    for packages, inputs in (("booktabs,graphicx", files), ("booktabs", files[1:])):  # only marks.tex needs scaling
        opening = rf"\documentclass[{points}pt]{{article}}\usepackage{{{packages}}}\begin{{document}}"
        (tmp_path / "paper.tex").write_text("\n".join([opening, *map(Path.read_text, inputs), r"\end{document}"]))
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-draftmode", "paper.tex"]
        log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
        assert log.returncode == 0 and not re.findall("Overfull.*", log.stdout)
