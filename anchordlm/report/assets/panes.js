// Draws a case's rollouts side by side. Text from the data or the address reaches the page only as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("rollouts-data").textContent);
const CONTEXT_LINES = 4;

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

// `sides` holds the title and the line in rollouts.jsonl of each rollout. Returns the last step at which a token is set.
function drawPanes(sides) {
  const held = sides.map(({ line }) => data.rollouts[line]).filter(Boolean);
  const [before, after] = held.length ? data.prompts[held.at(-1).prompt] : [""];
  const hole = after === undefined ? [] : [element("span", "token fresh", "<hole>"), after];
  byId("prompt").replaceChildren(before, ...hole);
  byId("prompt").hidden = !before && !after;
  byId("panes").replaceChildren(...sides.map(({ title, line }) => (data.rollouts[line] ? pane : absentPane)(title, line)));
  const steps = held.flatMap((rollout) => rollout.setAt ?? []);
  byId("player").hidden = byId("legend").hidden = steps.length === 0;
  byId("rounds-legend").hidden = !held.some((rollout) => rollout.rounds);
  return Math.max(0, ...steps);
}

function absentPane(title, line) {
  const box = element("div", "pane absent");
  const where = `This page holds a sample, and this rollout is not in it. It is line ${line} of rollouts.jsonl, in the run's folder:`;
  box.append(element("h3", "", title), element("p", "", where), element("pre", "", `sed -n ${line}p rollouts.jsonl`));
  return box;
}

function pane(title, line) {
  const rollout = data.rollouts[line];
  const heading = element("h3", "", title);
  heading.append(element("span", "status", rollout.status || (rollout.success ? "passed" : "failed")));
  const pins = element("span", "pins");
  pins.append(...rollout.pins.map((pin) => element("span", "pin", pin)));
  if (rollout.note) pins.append(element("span", "note", rollout.note));
  heading.append(pins);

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
  box.append(...(rollout.rounds ?? []).map(round));
  return box;
}

// `texts` holds a span of the draft that stays, one that is unpinned, what came back for it, a span that stays, and so on.
function round(texts, index) {
  const draft = element("pre", "");
  draft.append(...texts.map((text, place) => (place % 3 && text ? element(place % 3 === 1 ? "del" : "ins", "", text) : text)));
  const box = element("div", "round");
  box.append(element("h4", "", index ? `Round ${index + 1}, on the result of round ${index}` : "Round 1, on the draft"), draft);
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
    node.dataset.step = step;
    return node;
  });
}

function maskAfter(now) {
  for (const node of byId("panes").querySelectorAll(".token")) {
    const step = Number(node.dataset.step);
    node.classList.toggle("masked", step > now);
    node.classList.toggle("fresh", step === now && step > 0);
  }
}
