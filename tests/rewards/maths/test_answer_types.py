"""The type of the gold answer decides how a stated answer is compared with it."""

# ruff: noqa: RUF001
import json
import random
from fractions import Fraction
from itertools import permutations
from pathlib import Path

import pytest

from anchordlm import Task
from anchordlm.rewards import run_all

# Each row is a gold answer, what passes for it in a box, what doesn't, and perhaps the question.
# A broken bar separates the answers.
BOXED = {
    "number": [
        (
            "17",
            r"\color{red}{17} ¦ {\color{blue} 17} ¦ \textcolor{red}{\mathbf{17}} ¦ \underline{17} ¦ \bf 17",
            r"\bm{71}",
        ),
        (
            "17",
            r"\Large 17 ¦ \mathit{17} ¦ \textbf{17 cats} ¦ \,17\, ¦ 17. ¦ \{17\} ¦ (17) ¦ 017",
            r"17! ¦ 17i ¦ 17\mathrm{i}",
        ),
        ("17", r"\colorbox{yellow}{17} ¦ \textcolor[rgb]{1,0,0}{17} ¦ \pmb{17} ¦ \mathbf{x = 17}", r"17\mathrm{e}"),
        (
            "22",
            r"22^{\text{nd}} ¦ 22\text{nd} ¦ 22^{nd} ¦ 22^\mathrm{nd} ¦ 22nd \text{ floor}",
            r"22^{n} ¦ 22^2 ¦ 22\pi",
        ),
        ("-3", r"\mathbf{-3} ¦ -\mathbf{3} ¦ \boldsymbol{x} = -3 ¦ -\$3", r"\pm 3 ¦ \mathbf{3} ¦ x \le -3 ¦ x \ne -3"),
        (
            "6.02e23",
            r"6.02\times10^{23} ¦ 60.2 \cdot 10^{22} ¦ 6.02E+23 ¦ 6.02 × 10²³ ¦ 6.02 x 10^23",
            r"6.02e22 ¦ 6.02",
        ),
        (r"1.6 \times 10^{-19}", r"1.6e-19 ¦ 1.6*10^-19 ¦ 1.6e-19 \text{ C}", r"1.7e-19 ¦ 0 ¦ 1.6e19"),
        ("1000000", r"10^6 ¦ 1e6 ¦ 1{,}000{,}000 ¦ 10,00,000", r"1000001 ¦ 1000001.0 ¦ 10^6 + 1 ¦ 1,000"),
        (r"2^{100}", r"4^{50} ¦ 1267650600228229401496703205376", r"2^{100}+1 ¦ 1267650600228229401496703205377"),
        (
            r"\sqrt{2}",
            r"1.41421 ¦ \sqrt2 \approx 1.414 ¦ x = 2^{1/2} ¦ \frac{2}{\sqrt2}",
            r"1.414 ¦ 3 \approx \sqrt{2}+1",
        ),
        ("0.75", r"\frac34 ¦ \tfrac{3}{4} ¦ 3:4 ¦ \frac{6}{8} = 0.75", r"4:3 ¦ 3:4:1 ¦ 3, 4 ¦ \frac34 \approx 9"),
        ("1A_{16}", r"1A ¦ \text{1A}_{16}", r"1A_{12}"),
    ],
    "unit": [
        (
            "9 (apples)",
            r"9 ¦ 9 \text{ apples} ¦ 9 \text{ red apples} ¦ 9 \text{ (apples)} ¦ 9.0",
            r"8 \text{ apples} ¦ 90",
        ),
        ("14 (miles)", r"14 ¦ 14\text{ mi}", r"14 \text{ km} ¦ 14 \text{ thousand miles}"),
        ("2.5 (dollars)", r"\$2.50 ¦ 2\frac12", r"2.5 \text{ cents}"),
        ("36 (square feet)", r"36 ¦ 36\text{ ft}^2 ¦ 36 \text{ sq. ft.}", r"36\text{ ft} ¦ 36^2"),
        ("12 (cm)", r"12 ¦ 12cm ¦ 12\,\mathrm{cm}", r"12\,\mathrm{mm}"),
        ("5 (m)", r"5 ¦ 5 \text{ metres}", r"5\text{ km}"),
        ("1,250 (toy cars)", r"1250", r"250"),
        ("7 (boys and girls)", r"7", r"8"),
        (
            "9.8",
            r"9.8\ \text{m/s}^2 ¦ 9.8 \frac{\mathrm{m}}{\mathrm{s}^2} ¦ 9.8 m/s² ¦ 9.8~\mathrm{N\cdot kg^{-1}}",
            "9.8^2",
        ),
        ("9.8", r"9.8\,\Omega ¦ 9.8\,\mu\text{m} ¦ 9.8 \text{ kPa} ¦ 9.8\text{ g/cm}^3", "9.8x"),
        (r"9.8 \text{ m/s}^2", r"9.8 ¦ 9.8\,\mathrm{m\,s^{-2}}", r"9.8\text{ m/s} ¦ 9.8\text{ cm/s}^2"),
        ("60 mph", r"60 \text{ miles per hour} ¦ 60\,\frac{\text{mi}}{\text{h}}", r"60\text{ km/h}"),
        (r"20^\circ\text{C}", r"20 ¦ 20\,{}^{\circ}\mathrm{C} ¦ 20℃ ¦ 20 \text{ degrees Celsius}", r"20^\circ\text{F}"),
        (
            "15",
            r"\$15/\text{h} ¦ \$15 \text{ per hour} ¦ 15 \text{ dollars an hour} ¦ 15¢",
            r"15/x ¦ 15 \text{ or more}",
        ),
        (r"3\sqrt{2}", r"3\sqrt2\text{ m} ¦ \sqrt{18} \text{ units}", r"3\sqrt2 h ¦ 3\sqrt{2}\sin x"),
        ("2m", r"2 \cdot m ¦ m + m", "2"),
        ("2 hours 30 minutes", r"2\text{ h } 30\text{ min} ¦ 2 hours and 30 minutes", r"2 hours ¦ 30 hours 2 minutes"),
    ],
    "equation": [
        (
            "12",
            r"x = 12 ¦ f(3) = 12 ¦ a_{10} = 12 ¦ AB = 12 ¦ \angle ABC = 12^\circ ¦ 3 \times 4 = 12",
            "3x = 12 ¦ x + y = 12",
        ),
        (
            "12",
            r"\text{Area} = 12 ¦ x = 3 \cdot 4 = 12 ¦ P(X = 2) = 12",
            r"x^2 = 12 ¦ \frac{x}{2} = 12 ¦ |x| = 12 ¦ -x = 12",
        ),
        (
            "12",
            r"\theta \approx 12 ¦ \lim_{x \to 0} f(x) = 12",
            r"2^x = 12 ¦ \sqrt{x} = 12 ¦ 2ab = 12 ¦ 3(x) = 12 ¦ 2e + f = 12",
        ),
        ("12", r"x+y = 12", r"x - y = 12 ¦ 3x = 12 ¦ x = 5, y = 12", "If 3x = 12 and y = 8, find $x + y$."),
        ("0", "0", "x^2 - 4x + 4 = 0", "Find the discriminant of x^2 - 4x + 4."),
        ("1", r"\sin x = 1", r"\cos x = 1", r"What is the value of $\sin x$?"),
        ("x = 5", r"5 ¦ x=5.0 ¦ x = \frac{10}{2} = 5", "y = 5 ¦ 2x = 10 ¦ x > 5 ¦ x = -5"),
        ("y = 2x + 3", r"2x+3 ¦ y = 3 + 2x ¦ 2x - y + 3 = 0", "y = 2x - 3 ¦ 2y = 2x + 3 ¦ y > 2x + 3 ¦ z = 2x + 3"),
        ("x^2 + y^2 = 25", r"y^2 + x^2 = 25 ¦ x^2 + y^2 - 25 = 0", r"25 ¦ x^2 + y^2 = 5 ¦ x^2 + y^2 \le 25 ¦ 0 = 0"),
        ("x^2 - 1", r"f(x) = (x-1)(x+1) ¦ \frac{dy}{dx} = x^2 - 1", r"x^2 - 1 = 0 ¦ 2y = x^2 - 1 ¦ x^2 - 1, x"),
        ("x + y < 3", r"3 > x + y", r"x + y \le 3 ¦ 3"),
    ],
    "ratio": [
        (
            "1:2:3",
            r"1 : 2 : 3 ¦ 2:4:6 ¦ a:b:c = 1:2:3 ¦ 1\colon 2\colon 3",
            r"3:2:1 ¦ 1:2 ¦ \frac16 ¦ 1, 2, 3 ¦ 1:2:3:1 ¦ 0:0:0",
        ),
        ("3:4", r"6:8 ¦ \frac34 ¦ 3 \text{ to } 4", r"4:3 ¦ 3:4:1 ¦ 3 ¦ 3, 4"),
        ("2:1", r"2 ¦ 4:2", "1:2"),
        (r"1:\sqrt{3}:2", r"\sqrt3 : 3 : 2\sqrt3", r"1:2:\sqrt3"),
        ("5:12", r"10:24 ¦ \frac{5}{12}", "12:5", "What is the ratio of cats to dogs?"),
        (r"\frac{1}{6}", "1:6", "1:2:3"),
    ],
    "time": [
        (
            "4:30 PM",
            r"4:30 ¦ 16:30 ¦ 04:30\,\text{pm} ¦ \text{4:30 P.M.} ¦ 4{:}30\text{ pm}",
            "4:30 AM ¦ 4:03 PM ¦ 2:15 PM ¦ 4",
        ),
        ("7:00 a.m.", r"7 \text{ AM} ¦ 7am ¦ 07:00", "7 PM ¦ 19:00 ¦ 7:30 AM"),
        ("12:15 AM", "00:15", "12:15 PM"),
        ("2:15:40", "02:15:40", "2:15 ¦ 2:40:15 ¦ 4:30:80 ¦ 14:15:40"),
        ("3:30 (p.m.)", "3:30 PM", "3:30 AM"),
    ],
    "list": [
        ("1,1,2", r"2, 1, 1 ¦ 1, 1 \text{ and } 2 ¦ \lambda = 1, 1, 2", "1, 2 ¦ 1, 2, 2 ¦ 1, 1, 1, 2 ¦ 112"),
        (
            "2, 3",
            r"x = 3 \text{ or } x = 2 ¦ \{3, 2\} ¦ x_1 = 2, x_2 = 3 ¦ 2;3",
            "2, 3, 3 ¦ 2, 3, 4 ¦ (2, 3) ¦ [2, 3] ¦ 2:3",
        ),
        (r"1 \pm \sqrt{2}", r"1-\sqrt2, 1+\sqrt2 ¦ x = 1 \pm \sqrt2", r"1 + \sqrt2 ¦ -1 \pm \sqrt2"),
        ("-2, 2", r"\pm 2 ¦ x = ±2", "2 ¦ (-2, 2) ¦ -2 < x < 2"),
        ("x = 1, y = 2", "y = 2, x = 1 ¦ (1, 2) ¦ 1, 2 ¦ (x, y) = (1, 2)", "x = 2, y = 1 ¦ 2, 1 ¦ (2, 1)"),
        ("(1, 2), (3, 4)", "(3,4), (1,2)", r"(2,1), (3,4) ¦ (1,2) ¦ (1,4), (3,2)"),
        ("1,000, 2,000", "2000, 1000", "1, 0, 2, 0"),
        ("1, 2, 100", "1,2,100", "1, 2100"),
        ("3, 5, 8", "3, 5, 8 ¦ (3, 5, 8)", "8, 5, 3", "Write them from least to greatest."),
        ("3, 5, 8", "8, 5, 3", "3, 5", "Give them in any order."),
    ],
    "set": [
        (r"\{1, 4\}", r"\left\{4, 1\right\} ¦ 1, 4 ¦ x \in \{1, 4\} ¦ {1, 4}", r"(1, 4) ¦ [1, 4] ¦ 1 < x < 4 ¦ \{1\}"),
        (
            r"\emptyset",
            r"\{\} ¦ ∅ ¦ \text{no solution} ¦ \text{No real solutions} ¦ x \in \varnothing",
            r"0 ¦ \{0\} ¦ \{\emptyset\}",
        ),
        (r"\{(1, 2)\}", "(1, 2)", r"\{1, 2\}"),
    ],
    "tuple": [
        (
            "(3, 4)",
            r"3, 4 ¦ x = 3, y = 4 ¦ \left(3, 4.0\right)",
            r"(4, 3) ¦ \{3, 4\} ¦ 3 < x < 4 ¦ [3, 4]",
            "Which point?",
        ),
        ("(3, 4)", "y = 4, x = 3", "x = 4, y = 3 ¦ x = 3, x = 4"),
        ("(4, -3)", "4, -3", r"\{4, -3\} ¦ -3, 4"),
        ("(1, 2, 3)", r"1, 2, 3 ¦ \langle 1, 2, 3 \rangle ¦ [1, 2, 3]", r"(1, 3, 2) ¦ \{1, 2, 3\} ¦ (1, 2) ¦ 1:2:3"),
        ("(1,250)", "(1, 250)", "1250"),
        (
            r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}",
            r"\begin{bmatrix} 0.5 \\ 3 \end{bmatrix} ¦ (\frac12, 3)",
            r"(3, 0.5)",
        ),
        (
            r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}",
            r"\begin{bmatrix}1&2\\3&4.0\\ \end{bmatrix}",
            r"\begin{pmatrix}1&3\\2&4\end{pmatrix} ¦ 1,2,3,4",
        ),
    ],
    "interval": [
        (
            "(2, 5)",
            r"2 < x < 5 ¦ 5 > x > 2 ¦ x \in (2, 5) ¦ x > 2 \text{ and } x < 5",
            r"2, 5 ¦ [2, 5] ¦ 2 \le x < 5 ¦ \{2, 5\}",
        ),
        ("(2, 5)", r"\{t : 2 < t < 5\}", r"x > 2 \text{ or } x < 5 ¦ x^2 - 7x + 10 < 0 ¦ (5, 2) ¦ 2 < 5"),
        (
            r"[2, \infty)",
            r"x \geq 2 ¦ 2 ≤ x ¦ x >= 2 ¦ [2, +∞) ¦ \{x \in \mathbb{R} \mid x \geqslant 2\}",
            "x > 2 ¦ 2 ¦ x ≤ 2",
        ),
        (
            r"[2, \infty)",
            r"\left\{x \,\middle|\, x \ge 2\right\}",
            r"\{x \in \mathbb{Z} \mid x \ge 2\} ¦ 2x \ge 4 ¦ x = 2",
        ),
        (r"x \le \frac{1}{2}", r"(-\infty, 0.5] ¦ 0.5 \ge x", r"x < \frac12 ¦ \frac12 ¦ [\frac12, \infty)"),
        (
            r"(-\infty,1)\cup(3,\infty)",
            r"x < 1 \text{ or } x > 3 ¦ (3, ∞) U (-∞, 1) ¦ x>3, x<1",
            "1 < x < 3 ¦ x > 3 ¦ 1, 3",
        ),
        (
            r"x \neq 2",
            r"(-\infty,2)\cup(2,\infty) ¦ \mathbb{R} \setminus \{2\} ¦ \mathbb{R}-\{2\}",
            r"2 ¦ x = 2 ¦ \mathbb{R}",
        ),
        (r"(-\infty, \infty)", r"\mathbb{R} ¦ \text{all real numbers} ¦ x \in \mathbb{R}", r"\emptyset ¦ (0, \infty)"),
        (r"(0, \frac{\sqrt{2}}{2}]", r"0 < a \le \frac{1}{\sqrt2}", r"0 < a \le 0.7"),
        (r"[0, \pi)", r"0 \le \theta < \pi", r"0 \le \theta \le \pi"),
        (r"\{x | x < -1 \text{ or } x \ge 3\}", r"(-\infty,-1)\cup[3,+\infty)", r"(-\infty,-1)\cup(3,+\infty)"),
        (r"\{0\} \cup [1, 2]", r"[1,2] \cup \{0\}", "[0, 2] ¦ [1, 2]"),
        (r"x > 1, y < 2", "y < 2, x > 1", "(1, 2) ¦ x < 2, y > 1"),
    ],
    "choice": [
        (
            "B",
            r"b ¦ (b) ¦ \text{B} ¦ \mathrm{(B)}\ 14 ¦ B: 14 ¦ \text{Option B} ¦ \textbf{B. Paris}",
            r"C ¦ 14 ¦ 2B ¦ B + 1",
        ),
        (
            "B",
            r"B) 14 ¦ 14 \text{ (B)} ¦ (B)\ 20^\circ C",
            r"A, B ¦ B \text{ or } C ¦ (A) 13 (B) 14 ¦ \text{not B} ¦ AB",
        ),
        ("A, C", r"C, A ¦ \text{A and C}", "A ¦ A, B, C"),
        ("(B) 14", "B ¦ 14 ¦ (B) 14", "C ¦ 15"),
        ("14", r"\textbf{(B) }14 ¦ B. 14 ¦ \text{(B)}\ \$14", r"\textbf{(B)}\ 15 ¦ B ¦ (A) 13, (B) 14"),
    ],
    "formula": [
        ("2+3i", r"2 + 3\mathrm{i} ¦ z = 3i + 2 ¦ \frac{13}{2-3i}", "2 - 3i ¦ 2"),
        ("1, -1, i, -i", r"\pm 1, \pm i", r"\pm 1, i"),
        (r"(\pm 2, 0)", "(2,0), (-2,0)", "(2, -2, 0) ¦ (2, 0)"),
        ("2 (a-b)", "2a - 2b", "2"),
        ("2 m n", "2nm", "2"),
        (r"\left[\begin{array}{cc}1&0\\0&1\end{array}\right]", r"\begin{bmatrix}1&0\\0&1\end{bmatrix}", "1"),
        ("p - q", "-q + p", "q - p"),
        (r"\frac{\pi}{2}", r"\frac\pi2 ¦ 0.5\pi", r"\pi ¦ 90"),
        (
            "18",
            r"E[X] = 18 ¦ \text{She makes 18 dollars}",
            r"\alpha + \beta = 18 ¦ xy + yz = 18 ¦ > 18 ¦ \text{not } 18",
        ),
    ],
    "text": [
        ("Yes", r"\text{yes} ¦ \textbf{YES}.", r"\text{no} ¦ \text{yes or no} ¦ \text{not yes}"),
        (r"\text{ellipse}", r"\text{an ellipse}", r"\text{circle, ellipse}"),
        ("pine tree", r"\text{Pine tree}", r"\text{pine}"),
    ],
}
CHOICES = "Which is 9 + 5? (A) 13 (B) 14 (C) 15 (D) 16"
# Each row is a question, a reply, the gold answer that it passes for, and one that it doesn't.
REPLIES = [
    (CHOICES, "The correct option is B.", "B", "C"),
    (CHOICES, "A first try gives \\boxed{13}. The correct choice is (B).", "B", "A"),
    (CHOICES, "Option B is correct.", "B", "A"),
    (CHOICES, "So B is right, and C is wrong.", "B", "C"),
    (CHOICES, "9 + 5 = 14, so I choose B.", "B", "A"),
    (CHOICES, "A sum like this is easy. It is **C**.", "C", "A"),
    (CHOICES, "The answer is B, not C.", "B", "C"),
    (CHOICES, "The answer is A rather than D.", "A", "D"),
    (CHOICES, "The answer is A because D is too large.", "A", "D"),
    (CHOICES, "The answer is B or C.", None, "B"),
    (CHOICES, "The answer is (B) 14 or (C) 15.", None, "B"),
    (CHOICES, "The answer is either option B or option C.", None, "B"),
    (CHOICES, "The answer is not B.", None, "B"),
    (CHOICES, "The options are\n(A) 13\n(B) 14\n(C) 15\n(D) 16", None, "D"),
    (CHOICES, "\\boxed{C}\nOn reflection:\n#### D", "D", "C"),
    (CHOICES, "Answer: b", "B", "A"),
    (CHOICES, "<answer>The best option is (D) 16.</answer>", "D", "A"),
    (CHOICES, "The answer is (B) 14.", "14", "13"),
    (CHOICES, "**Answer: B. 14**", "14", "13"),
    (CHOICES, "We get \\boxed{14}.\nAnswer: B", "14", "13"),
    ("Is it prime?", "\\boxed{\\text{yes}}\nWait, 91 = 7 * 13. The answer is no.", "no", "yes"),
    ("Is it prime?", "Yes", "yes", "no"),
    ("Solve it.", "\\boxed{2} fails the check, so the answer is no solution.", r"\emptyset", None),
    ("Solve it.", "So x < -1 or x > 4.", r"(-\infty,-1)\cup(4,\infty)", "4"),
    ("Solve it.", "The answer is x ≥ 2.", r"[2,\infty)", "2"),
    ("Solve it.", "The solution set is {1, 4}.", r"\{1,4\}", "4"),
    ("Solve it.", "The answer is 3x = 12.", None, "12"),
    ("Solve it.", "The roots are \\boxed{1}, \\boxed{1} and \\boxed{2}.", "1,1,2", "1, 2"),
    ("What ratio?", "So they are in the ratio 1 : 2 : 3.", "1:2:3", "3"),
    ("When?", "She arrives at 3:45 p.m. on Monday.", "3:45 PM", "3:45 AM"),
    ("When?", "The answer is 3:45 P.M. That is late.", "15:45", "3:45 AM"),
    ("How many?", "The answer is \\textbf{12}.", "12", "1"),
    ("How many?", "So there are $\\color{red}{12}$ in all.", "12", "1"),
    ("How fast?", "So it falls at 9.8 m/s^2.", "9.8", "2"),
    ("How far?", "He ran 14 kilometers.", "14 (km)", "14 (miles)"),
    ("How many?", "She has 9 left.", "9 (apples)", "8 (apples)"),
    ("How many?", "The answer is 9 instead of 5.", "9", "5"),
    ("How many?", "Answer: 9 rather than 5", "9", "5"),
    ("How many?", "So it is 9, not 5.", "9", "5"),
    ("Are there 9?", "We get 9 rather than 5.", "9", "5"),
    ("How many?", "<answer>9 and not 5</answer>", "9", "5"),
    ("How many?", "The answer is 9 (not 5).", "9", "5"),
    ("How many?", "The answer is 7, greater than 5.", "7", "5"),
    ("How high?", "The answer is 6 when x = 3.", "6", "3"),
    ("How high?", "The answer is 6, which is reached at t = 3.", "6", "3"),
    ("How high?", "The maximum is 6 at x = 3.", "6", "3"),
    ("How high?", "Final answer: 6, attained at t = 3", "6", "3"),
    ("How many?", "The answer is 5, no wait, 7.", "7", "5"),
    ("How many?", "The answer is 9, or maybe 5.", None, "9"),
    ("How many?", "The answer is 9 (or 5).", None, "9"),
    ("How many?", "The answer is 9 apples or 5 apples.", None, "5"),
    ("How many?", "The answer is anything other than 9.", None, "9"),
    ("How many in 2 days?", "She sells 64 tickets in 2 days.", "64", "2"),
    ("How many in two days?", "She sells 64 tickets in 2 days.", "64", "2"),
    ("How long for 64 tickets?", "She sells the 64 tickets in 2 days.", "2", "64"),
    ("How long for 64 tickets?", "It takes 2 days to sell 64 tickets.", "2", "64"),
    ("What do 1,500 pens cost?", "Answer: It costs $30 to buy 1500 pens.", "30", "1500"),
    ("How many eggs fit 3 boxes?", "Answer: 3 boxes hold 18 eggs.", "18", "3"),
    ("He had 10 and lost 5.", "So he has 5 left.", "5", "10"),
    ("He had 10 and lost 5.", "With 7 more days to go, his total is 5.", "5", "7"),
    ("How many?", "\\boxed{12}<|im_end|>\nThe answer is 13.", "12", "13"),
    ("How many?", "The answer is 12<|return|>", "12", "13"),
    ("How many?", "#### 12<EOT>", "12", "13"),
    ("How many?", "\\boxed{7}. No, the answer is less than 7.", None, "7"),
    ("How many?", "The answer is:\n\\[ x = 18 \\]\nCheck: 18 / 2 = 9", "18", "9"),
    ("How many?", "\\boxed{\\text{about 2 1/2 cups}}", "2.5", "2"),
    ("How many?", "\\boxed{\\text{Tom has 5 and Ann has 7}}", None, "5"),
    ("How many?", "\\boxed{\\text{Tom has 5 and Ann has 7}}", None, "7"),
    ("How many?", "To double-check our answer: 3 * 4 = 12. \\boxed{4}\nTo confirm the answer: 12 / 4 = 3", "4", "3"),
]


def misjudged(cases):
    """Of (question, gold, reply, passes), those with another verdict."""
    statuses = run_all([Task("t", case[0], answer=case[1]) for case in cases], [case[2] for case in cases])
    expected = ["passed" if case[3] else "wrong_answer" for case in cases]
    return [case[1:] for case, status, right in zip(cases, statuses, expected, strict=True) if status != right]


@pytest.mark.parametrize("kind", BOXED)
def test_boxed_answers(kind):
    cases = [
        (question[0] if question else "p", gold, f"So the result is $\\boxed{{{answer}}}$.", passes)
        for gold, right, wrong, *question in BOXED[kind]
        for passes, answers in ((True, f"{gold} ¦ {right}"), (False, wrong))
        for answer in answers.split(" ¦ ")
    ]
    assert misjudged(cases) == []


def test_answers_in_prose():
    cases = [
        (question, gold, reply, passes)
        for question, reply, right, wrong in REPLIES
        for passes, gold in ((True, right), (False, wrong))
        if gold
    ]
    assert misjudged(cases) == []


PROBLEMS = [json.loads(line) for line in (Path(__file__).parent / "worded_answers.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("kind", sorted({problem["kind"] for problem in PROBLEMS}))
def test_answers_as_chat_models_word_them(kind):
    """The replies and their verdicts are model-written."""
    cases = [
        (problem["prompt"], problem["answer"], reply, verdict == "right")
        for problem in PROBLEMS
        if problem["kind"] == kind
        for verdict in ("right", "wrong")
        for reply in problem[verdict]
    ]
    assert misjudged(cases) == []


def test_which_orders_of_random_terms_pass():
    rng, cases = random.Random(0), []
    for _ in range(30):
        terms = [rng.randint(1, 4) for _ in range(3)]
        for others in {*permutations(terms), tuple(rng.randint(1, 4) for _ in range(3))}:
            is_proportional = len({Fraction(ours, theirs) for ours, theirs in zip(terms, others, strict=True)}) == 1
            for layout, passes in [
                ("{}, {}, {}", sorted(terms) == sorted(others)),
                ("({}, {}, {})", tuple(terms) == others),
                ("{}:{}:{}", is_proportional),
            ]:
                cases.append(("p", layout.format(*terms), f"\\boxed{{{layout.format(*others)}}}", passes))
    assert misjudged(cases) == []


def test_a_set_with_plus_or_minus_holds_both_values():
    task = Task("t", "Solve it.", answer=r"\{-2, 2, 5\}")
    replies = [r"\boxed{\{\pm 2, 5\}}", r"\boxed{\{\pm 3, 5\}}"]
    assert run_all([task, task], replies) == ["passed", "wrong_answer"]
