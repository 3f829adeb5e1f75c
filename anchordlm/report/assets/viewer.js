"use strict";
// Text from the data reaches the page only through textContent and Option, never as markup.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("rollouts-data").textContent);
const filters = [...byId("filters").children];
const slider = byId("step");
const CONTEXT_LINES = 4;
let row, cases, tokens, timer;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function matching(filter) {
  return row.cases.filter((each) => filter === "all" || each.outcome === filter);
}

function word(outcome) {
  return row.words[outcome] ?? outcome;
}

function showRow() {
  row = data.rows[byId("row").selectedIndex];
  const totals = { ...row.totals, all: Object.values(row.totals).reduce((sum, count) => sum + count) };
  for (const button of filters) {
    const { filter } = button.dataset;
    const held = matching(filter).length;
    button.firstChild.textContent = `${word(filter).replace(/^./, (letter) => letter.toUpperCase())} `;
    button.lastChild.textContent = held === totals[filter] ? held : `${held} of ${totals[filter]}`;
    button.hidden = filter !== "all" && row.titles.length === 1;
  }
  showFilter("all");
}

function showFilter(filter) {
  for (const button of filters) button.setAttribute("aria-pressed", button.dataset.filter === filter);
  cases = matching(filter);
  const label = ({ task, outcome }) => (["fixed", "broken"].includes(outcome) ? `${task} (${word(outcome)})` : task);
  byId("task").replaceChildren(...cases.map((each) => new Option(label(each))));
  showCase();
}

function showCase() {
  pause();
  const shown = cases[byId("task").selectedIndex];
  byId("empty").hidden = Boolean(shown);
  byId("case").hidden = !shown;
  tokens = [];
  if (!shown) return;
  const rollouts = shown.rollouts.map((id) => data.rollouts[id]);
  const [before, after] = data.prompts[rollouts.at(-1).prompt];
  const hole = after === undefined ? [] : [element("span", "token fresh", "<hole>"), after];
  byId("prompt").replaceChildren(before, ...hole);
  const titles = row.titles.slice(-rollouts.length);
  byId("panes").replaceChildren(...rollouts.map((rollout, side) => pane(titles[side], rollout)));
  byId("player").hidden = byId("legend").hidden = tokens.length === 0;
  slider.max = Math.max(0, ...tokens.map((token) => token.step));
  showStep(slider.max);
}

function pane(title, rollout) {
  const heading = element("h3", "", title);
  heading.append(...rollout.anchors.map(([at, text]) => element("span", "pin", `@${at} ${JSON.stringify(text)}`)));
  if (rollout.invalid) heading.append(element("span", "pin", `refused: ${rollout.invalid}`));
  heading.append(element("span", "status", rollout.status || (rollout.success ? "passed" : "failed")));

  const canvas = element("pre", "canvas");
  canvas.append(...(rollout.tokens ? pieces(rollout) : [rollout.text]));
  const [before, after] = data.prompts[rollout.prompt];
  if (after !== undefined) {
    canvas.prepend(element("span", "context", before.split("\n").slice(-CONTEXT_LINES).join("\n")));
    canvas.append(element("span", "context", after.split("\n").slice(0, CONTEXT_LINES).join("\n")));
  }

  const box = element("div", rollout.success === null ? "pane scored" : rollout.success ? "pane success" : "pane");
  box.append(heading, canvas);
  if (rollout.detail) box.append(element("pre", "detail", rollout.detail));
  return box;
}

function pieces(rollout) {
  let ended = false;
  return rollout.tokens.map((text, position) => {
    const step = rollout.setAt[position];
    const node = element("span", "token", text ?? "");
    ended ||= text === null;
    node.classList.toggle("end", text === null);
    node.classList.toggle("partial", text === "");
    node.classList.toggle("cut", ended);
    node.classList.toggle("anchor", step === 0);
    node.title = `position ${position}, ${step === 0 ? "anchor" : `step ${step}`}`;
    tokens.push({ node, step });
    return node;
  });
}

function showStep(wanted) {
  slider.value = wanted;
  const now = slider.valueAsNumber;
  byId("step-label").textContent = `step ${now} of ${slider.max}`;
  for (const { node, step } of tokens) {
    node.classList.toggle("masked", step > now);
    node.classList.toggle("fresh", step === now && step > 0);
  }
}

function pause() {
  clearInterval(timer);
  timer = undefined;
  byId("play").textContent = "Play";
}

function playOrPause() {
  if (timer) return pause();
  if (slider.value === slider.max) showStep(0);
  byId("play").textContent = "Pause";
  const delay = Math.min(700, Math.max(30, 5000 / slider.max));
  timer = setInterval(() => {
    showStep(slider.valueAsNumber + 1);
    if (slider.value === slider.max) pause();
  }, delay);
}

function moveStep(by) {
  pause();
  showStep(slider.valueAsNumber + by);
}

function moveTask(by) {
  if (cases.length === 0) return;
  byId("task").selectedIndex = (byId("task").selectedIndex + by + cases.length) % cases.length;
  showCase();
}

const keys = {
  ArrowLeft: () => moveStep(-1),
  ArrowRight: () => moveStep(1),
  ArrowUp: () => moveTask(-1),
  ArrowDown: () => moveTask(1),
  " ": playOrPause,
};

byId("viewer").addEventListener("keydown", (event) => {
  const ownKey = event.target.matches(event.key === " " ? "select, button" : "select");
  if (!keys[event.key] || ownKey || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  keys[event.key]();
});
for (const button of filters) button.addEventListener("click", () => showFilter(button.dataset.filter));
byId("row").addEventListener("change", showRow);
byId("task").addEventListener("change", showCase);
byId("previous").addEventListener("click", keys.ArrowUp);
byId("next").addEventListener("click", keys.ArrowDown);
byId("play").addEventListener("click", playOrPause);
slider.addEventListener("input", () => moveStep(0));

byId("row").append(...data.rows.map((each) => new Option(each.label)));
showRow();
