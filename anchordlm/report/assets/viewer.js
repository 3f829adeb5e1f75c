// The viewer's controls. They and the panes are all drawn from `state`, which the address also holds.
const FIELDS = ["row", "task", "seed", "outcome", "search", "step"];
const LISTED = 2000; // options of the task menu
const viewer = byId("viewer");
const slider = byId("step");
let state, row, matches, listed, shown, timer;
let usesTab = false;

function show(wanted) {
  pause();
  row = data.rows.find(({ label }) => label === (wanted.row ?? data.rows[0].label));
  state = { ...wanted, row: row?.label ?? wanted.row };
  if (!row?.outcomes.includes(state.outcome)) state.outcome = undefined;
  matches = row ? matching(row, state) : [];
  shown = row && (state.task === undefined ? firstCase(row, matches, state.search) : findCase(row, state));
  if (shown) {
    for (const filter of ["outcome", "search"]) {
      if (!matching(row, { [filter]: state[filter] }).includes(shown)) state[filter] = undefined;
    }
    matches = matching(row, state);
    Object.assign(state, { task: shown.task, seed: shown.seed });
  }
  drawControls();
  byId("empty").textContent = shown ? "" : whyEmpty();
  byId("case").hidden = !shown;
  byId("case-name").textContent = shown ? `${shown.name}, in the row ${row.label}` : "";
  slider.max = drawPanes(shown ? sidesOf(row, shown) : []);
  showStep(/^\d+$/.test(state.step) ? state.step : slider.max);
}

function whyEmpty() {
  const quoted = (text) => `“${text.slice(0, 200)}”`;
  if (!row) return `This report has no row ${quoted(state.row)}. The link may be to another report.`;
  if (state.task !== undefined) {
    const seed = state.seed ? ` with seed ${quoted(state.seed)}` : "";
    return `This row has no task ${quoted(state.task)}${seed}. The link may be to another report.`;
  }
  const filters = ["search", "outcome"].filter((name) => state[name]).map((name) => `the ${name} ${quoted(state[name])}`);
  const others = state.search ? data.rows.filter((each) => matching(each, { search: state.search }).length) : [];
  const where = others.slice(0, 3).map(({ label }) => quoted(label)).join(", ") + (others.length > 3 ? " and more" : "");
  const hint = others.length && !others.includes(row) ? ` The search matches in other rows: ${where}.` : "";
  return `No rollout of this row matches ${filters.join(" and ")}.${hint}`;
}

function drawControls() {
  byId("row").selectedIndex = data.rows.indexOf(row);
  if (byId("search").value !== (state.search ?? "")) byId("search").value = state.search ?? "";
  const outcomes = row ? [undefined, ...row.outcomes] : [];
  [...byId("filters").children].forEach((button, index) => {
    const outcome = outcomes[index];
    const cases = index < outcomes.length ? matching(row, { outcome, search: state.search }) : [];
    const held = cases.filter((each) => each.isHeld).length;
    const unit = row?.counting ? (cases.length === 1 ? " rollout" : " rollouts") : "";
    const count = element("span", "", (held === cases.length ? held : `${held} of ${cases.length}`) + unit);
    button.replaceChildren(`${(outcome ?? "all").replace(/^./, (letter) => letter.toUpperCase())} `, count);
    button.dataset.filter = outcome ?? "all";
    button.hidden = index >= outcomes.length || (outcome === "no value" && cases.length === 0);
    button.setAttribute("aria-pressed", index < outcomes.length && outcome === state.outcome);
  });
  byId("counting").textContent = row?.counting ?? "";
  const start = Math.max(0, Math.min(matches.indexOf(shown) - LISTED / 2, matches.length - LISTED));
  listed = matches.slice(start, start + LISTED);
  const label = (each) => `${each.outcome}${each.isHeld ? "" : ", not in this page"}: ${each.name}`;
  byId("task").replaceChildren(...listed.map((each) => new Option(label(each))));
  if (listed.length < matches.length) {
    const rest = new Option(`Search for the other ${matches.length - listed.length}.`);
    byId("task").append(Object.assign(rest, { disabled: true }));
  }
  byId("task").selectedIndex = listed.indexOf(shown);
}

function showStep(wanted) {
  slider.value = Math.min(wanted, slider.max);
  state.step = slider.value === slider.max ? undefined : slider.value;
  byId("step-label").textContent = `step ${slider.value} of ${slider.max}`;
  maskAfter(slider.valueAsNumber);
}

// The address and the history

// `section` is where the page is scrolled to, if that is not the viewer.
function address(section) {
  const isSet = (field) => state[field] || (field === "task" && state.task === "");
  const fields = FIELDS.filter(isSet).map((field) => [field, state[field]]);
  return `#${new URLSearchParams(section ? [...fields, ["section", section]] : fields)}`;
}

function record(method = "replaceState") {
  state.isPicked = true;
  if (location.hash !== address()) history[method](state, "", address());
}

function linkedFields() {
  return [...new URLSearchParams(location.hash.slice(1))].filter(([field]) => FIELDS.includes(field));
}

// An entry that names a section keeps the viewer's state too, so that Back and a reload find it.
function restore() {
  const named = linkedFields();
  const isNew = !history.state;
  show(named.length ? { ...Object.fromEntries(named), isPicked: true } : (history.state ?? state ?? {}));
  history.replaceState(state, "");
  const section = new URLSearchParams(location.hash.slice(1)).get("section");
  if (named.length && isNew) ((section && byId(section)) || viewer).scrollIntoView();
  if (named.length && !section) viewer.focus({ preventScroll: true });
}

// Once the browser has followed a link to a section, the picked rollout goes back into the address.
function keepRolloutInAddress() {
  if (!state.isPicked || linkedFields().length) return;
  const section = location.hash.slice(1) || "answer";
  history.replaceState(state, "", address(section === "rollouts" ? "" : section));
}

async function copyLink() {
  record();
  try {
    await navigator.clipboard.writeText(location.href);
    byId("copied").textContent = "The link is copied.";
  } catch {
    byId("copied").textContent = "The link is in the address bar.";
  }
}

// What the controls do

// Keeps the task where the changes allow it.
function change(changes) {
  const wanted = { ...state, ...changes, step: undefined };
  const target = data.rows.find(({ label }) => label === wanted.row) ?? data.rows[0];
  const kept = findCase(target, wanted);
  const isKept = kept && ("row" in changes || matching(target, wanted).includes(kept));
  show({ ...wanted, row: target.label, ...(isKept ? {} : { task: undefined, seed: undefined }) });
  byId("copied").textContent = "";
}

// Clearing the search keeps the rollout that it found.
function search(words) {
  change(words ? { search: words, task: undefined } : { search: undefined });
}

function pick({ task, seed }) {
  change({ task, seed });
}

function moveTask(by) {
  if (matches.length) pick(matches.at((Math.max(matches.indexOf(shown), by > 0 ? -1 : 0) + by) % matches.length));
}

function moveStep(by) {
  pause();
  showStep(slider.valueAsNumber + by);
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
    if (slider.value !== slider.max) return;
    pause();
    record();
  }, delay);
}

const KEYS = {
  ArrowLeft: [() => moveStep(-1), "replaceState"],
  ArrowRight: [() => moveStep(1), "replaceState"],
  ArrowUp: [() => moveTask(-1), "pushState"],
  ArrowDown: [() => moveTask(1), "pushState"],
  " ": [playOrPause, "replaceState"],
};

// The keys are the viewer's while the reader looks at it, however they came there. Elsewhere they scroll the page.
function isWatched() {
  const { top, bottom } = byId("rollouts").getBoundingClientRect();
  const barHeight = document.querySelector("nav").offsetHeight;
  if (viewer.contains(document.activeElement)) return top < innerHeight && bottom > barHeight;
  const middle = innerHeight / 2;
  return (top < middle && bottom > middle) || (top >= 0 && bottom <= innerHeight);
}

// A control that was reached by Tab keeps its own keys, and one that was clicked gives them up. A key that is held
// down to scroll the page goes on past the viewer.
function isOwnKey({ target, key, repeat }) {
  if (target === byId("search")) return key !== "ArrowUp" && key !== "ArrowDown";
  if (!viewer.contains(target)) return repeat || (usesTab && target !== document.body);
  return usesTab && target.matches(key === " " ? "select, pre, button" : "select, pre");
}

addEventListener("keydown", (event) => {
  if (event.target === byId("search") && event.key === "Enter") viewer.focus({ preventScroll: true });
  if (!KEYS[event.key] || !isWatched() || isOwnKey(event) || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  if (!usesTab || event.target.closest("#case") || !viewer.contains(event.target)) viewer.focus({ preventScroll: true });
  const [act, method] = KEYS[event.key];
  act();
  if (!event.repeat) record(method); // browsers limit how often the address may change
});
viewer.addEventListener("keyup", (event) => KEYS[event.key] && event.target === viewer && isWatched() && record());
addEventListener("keydown", (event) => (usesTab ||= event.key === "Tab"));
addEventListener("pointerdown", () => (usesTab = false));

function on(control, type, act, method) {
  control.addEventListener(type, () => {
    act();
    record(method);
  });
}

[...byId("filters").children].forEach((button, index) => {
  on(button, "click", () => change({ outcome: row.outcomes[index - 1] }), "pushState");
});
on(byId("row"), "change", () => change({ row: data.rows[byId("row").selectedIndex].label }), "pushState");
on(byId("task"), "change", () => pick(listed[byId("task").selectedIndex]), "pushState");
on(byId("search"), "input", () => search(byId("search").value));
on(byId("previous"), "click", () => moveTask(-1), "pushState");
on(byId("next"), "click", () => moveTask(1), "pushState");
on(byId("play"), "click", playOrPause);
on(slider, "change", () => moveStep(0));
slider.addEventListener("input", () => moveStep(0));
byId("copy").addEventListener("click", copyLink);
addEventListener("popstate", restore);
addEventListener("hashchange", keepRolloutInAddress);

byId("row").append(...data.rows.map((each) => new Option(each.label)));
restore();
