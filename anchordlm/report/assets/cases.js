// Looks up cases in the index. A case is a task and a seed of one row; the page may or may not hold its rollout.
const natural = new Intl.Collator("en", { numeric: true });

// Those that the page holds come first.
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
  return casesOf(row).find((each) => each.task === task && (!seed || !each.seed || each.seed === seed));
}

// The best of these to open with: one whose id is the search, or else one that shows what the row changes.
function firstCase(row, cases, search = "") {
  const named = cases.find((each) => each.task === search.trim());
  return named ?? cases.find((each) => each.isHeld && each.outcome === row.outcomes[0]) ?? cases[0];
}

function searchText(each) {
  const rollout = data.rollouts[each.line];
  const texts = rollout ? [...data.prompts[rollout.prompt], rollout.text ?? rollout.tokens.join("")] : [];
  return [each.name, ...texts].join("\n").toLowerCase();
}

function matching(row, { outcome, search }) {
  const words = (search ?? "").trim().toLowerCase();
  return casesOf(row).filter(
    (each) => (!outcome || each.outcome === outcome) && (!words || (each.text ??= searchText(each)).includes(words)),
  );
}

function sidesOf(row, shown) {
  const baseline = data.rows[row.baseline];
  const theirs = baseline && findCase(baseline, shown);
  return [...(theirs ? [{ title: baseline.title, line: theirs.line }] : []), { title: row.title, line: shown.line }];
}
