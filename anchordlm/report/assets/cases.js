// Looks up cases in the index. A case is a task and a seed of one row; the page may or may not hold its rollout.
const natural = new Intl.Collator("en", { numeric: true });

// Returns a row's cases, beginning with those whose rollouts the page holds.
function casesOf(row) {
  if (!row.cases) {
    const lines = row.lineRanges.flatMap(([first, last]) => Array.from({ length: last - first + 1 }, (_, n) => first + n));
    row.cases = data.taskLists[row.tasks].map(([task, seed], index) => ({
      task,
      seed,
      name: seed ? `${task}, seed ${seed}` : task,
      outcome: row.outcomes[row.outcomeIndexes[index]],
      line: lines[index],
      isHeld: lines[index] in data.rollouts,
    }));
    row.cases.sort((one, other) => other.isHeld - one.isHeld || natural.compare(one.name, other.name));
  }
  return row.cases;
}

function findCase(row, { task, seed }) {
  if (!row.casesByTask) {
    row.casesByTask = new Map(casesOf(row).map((each) => [each.task, []]));
    for (const each of casesOf(row)) row.casesByTask.get(each.task).push(each);
  }
  return row.casesByTask.get(task)?.find((each) => !seed || !each.seed || each.seed === seed);
}

// Picks the case to open with: one whose id is the search, or that holds the search as it was typed, or else one
// that shows what the row changes.
function firstCase(row, cases, search = "") {
  const named = cases.find((each) => each.task === search.trim());
  const exact = search ? cases.filter((each) => searchText(row, each).includes(folded(search))) : [];
  const best = exact.length ? exact : cases;
  return named ?? best.find((each) => each.isHeld && each.outcome === row.outcomes[0]) ?? best[0];
}

// A search ignores case and the kind of white space.
function folded(text) {
  return text.trim().toLowerCase().replace(/\s+/g, " ");
}

// Returns a case's searchable text: its name, its prompt, and each pane's status, anchors, output and failing test.
function searchText(row, each) {
  if (each.text === undefined) {
    const held = sidesOf(row, each).map(({ line }) => data.rollouts[line]).filter(Boolean);
    const prompt = held.length ? data.prompts[held.at(-1).prompt].join("<hole>") : "";
    const panes = held.flatMap((side) => [side.status, ...side.pins, side.text ?? side.tokens.join(""), side.detail]);
    const revising = held.flatMap((side) => [side.note, ...(side.rounds ?? []).flat()]);
    each.text = folded([each.name, prompt, ...panes, ...revising].join(" "));
  }
  return each.text;
}

// A case matches if it holds every word of the search, in any order. Words in double quotes must stand together.
function matching(row, { outcome, search }) {
  const terms = [...folded(search ?? "").matchAll(/"([^"]+)"(?!\S)|\S+/g)].map(([word, phrase]) => phrase ?? word);
  return casesOf(row).filter(
    (each) => (!outcome || each.outcome === outcome) && terms.every((term) => searchText(row, each).includes(term)),
  );
}

function sidesOf(row, shown) {
  const baseline = data.rows[row.baseline];
  const theirs = baseline && findCase(baseline, shown);
  return [...(theirs ? [{ title: baseline.title, line: theirs.line }] : []), { title: row.title, line: shown.line }];
}
