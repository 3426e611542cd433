// What is chosen, and keeping it fresh: from the server or, in a report, from the page itself.

const COLOURS = [
  "#2a78d6", "#e8702a", "#1fa37a", "#c9479b", "#8a63d2", "#c99a06",
  "#22a7c4", "#d9434e", "#7c9a2d", "#9c6b4e", "#7a8699", "#f08fb0",
];
const ROUND_MS = 1000;
const LISTED_AT_FIRST = 100;

const start = JSON.parse(byId("start").textContent);
const token = new URLSearchParams(location.search).get("token");
const rows = new Map();
const loaded = new Map(); // id -> {version, read, curves, details}
const colours = new Map(); // the chosen runs; each keeps its colour while others come and go
const problems = new Map();
let focused = null;
let listed = LISTED_AT_FIRST;
let revision = 0;
let drawn = "";
let wanted = location.hash.length > 1 ? location.hash.slice(1).split(",") : start.selected;

function matchingRows() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const text = (row) => [row.name, row.folder, row.sweep, row.state, row.job].join(" ").toLowerCase();
  const matches = [...rows.values()].filter((row) => words.every((word) => text(row).includes(word)));
  const isRunning = (row) => row.state === "running";
  return matches.sort((a, b) => isRunning(b) - isRunning(a) || b.created - a.created);
}

function chosenRuns() {
  const chosen = [...colours.keys()].filter((id) => rows.has(id)).map((id) => rows.get(id));
  const title = (row) => `${row.name} ${row.sweep}`.trim();
  return chosen.map((row) => {
    const isAmbiguous = chosen.some((other) => other !== row && title(other) === title(row));
    const label = isAmbiguous ? row.folder : title(row);
    return { curves: [], ...loaded.get(row.id), row, label, colour: colours.get(row.id) };
  });
}

function choose(ids) {
  const kept = ids.slice(0, COLOURS.length);
  for (const id of colours.keys()) if (!kept.includes(id)) colours.delete(id);
  for (const id of kept.filter((id) => !colours.has(id))) {
    colours.set(id, COLOURS.find((colour) => ![...colours.values()].includes(colour)));
  }
  complain("limit", ids.length > kept.length && `At most ${kept.length} runs are overlaid at once.`);
  wanted = null;
  history.replaceState(null, "", `#${kept.join(",")}`);
}

// The runs asked for once they appear, else the newest.
function chooseAtFirst() {
  const present = wanted.filter((id) => rows.has(id));
  const isStarting = wanted.length && wanted === start.selected;
  if (present.length) choose(present);
  else if (rows.size && !isStarting) choose(matchingRows().slice(0, 1).map((row) => row.id));
}

function complain(topic, message) {
  if (message) problems.set(topic, message);
  else problems.delete(topic);
  byId("notice").hidden = !problems.size;
  setText("notice", [...new Set(problems.values())].join(" "));
}

function draw() {
  const runs = chosenRuns();
  drawList(matchingRows(), listed, colours);
  byId("views").hidden = !runs.length;
  byId("empty").hidden = runs.length > 0 || !(revision || start.frozen);
  setText("empty", rows.size ? "Choose a run, or tick several to overlay them."
    : "There are no runs yet. They appear here as they are submitted.");
  if (!runs.length) return;
  const shown = runs.find((run) => run.row.id === focused) ?? runs[0];
  drawSummary(runs, shown.row.id);
  drawSettings(runs);
  drawDetails(shown);

  const read = Math.min(...runs.map((run) => run.read ?? 0));
  const isBare = runs.every((run) => !run.curves.length);
  const note = read < 1 ? `Reading metrics: ${Math.floor(100 * read)}%` : isBare ? "No metrics yet." : "";
  setText("reading", note);
  const options = {
    axis: byId("axis").value,
    smoothing: Number(byId("smoothing").value),
    logarithmic: byId("logarithmic").checked,
    everything: byId("everything").checked,
    isDark: darkness.matches,
  };
  const picture = JSON.stringify([options, runs.map((run) => [run.row.id, run.label, run.colour, run.version])]);
  if (picture !== drawn) drawCharts(runs, options);
  drawn = picture;
}

async function ask(path, query = {}) {
  const reply = await fetch(`api/runs${path}?${new URLSearchParams({ token, ...query })}`).catch(() => {
    throw new Error("The dashboard does not answer: it has stopped, or the tunnel is down. This is the last that it sent.");
  });
  if (reply.status === 404) return null; // the run was deleted
  if (!reply.ok) throw new Error(reply.status === 500 ? "The dashboard failed: see its terminal." : await reply.text());
  return reply.json();
}

async function refreshRows() {
  let reply = await ask("", { since: revision });
  const added = reply.rows.filter((row) => !rows.has(row.id)).length;
  if (rows.size + added !== reply.count) { // some are gone
    reply = await ask("");
    rows.clear();
  }
  for (const row of reply.rows) rows.set(row.id, row);
  revision = reply.revision;
  if (wanted) {
    chooseAtFirst();
    curvesLoop.wake();
    detailsLoop.wake();
  }
}

async function refreshChosen(fetchOne) {
  for (const id of loaded.keys()) if (!colours.has(id)) loaded.delete(id);
  await Promise.all([...colours.keys()].map(async (id) => {
    if (!loaded.has(id)) loaded.set(id, {});
    const own = loaded.get(id);
    Object.assign(own, await fetchOne(id, own));
  }));
}

async function refreshCurves() {
  await refreshChosen((id, own) => ask(`/${id}/curves`, { known: own.version ?? "" }));
  return [...loaded].some(([id, own]) => rows.has(id) && own.read < 1);
}

// Of the runs that are only overlaid, just the settings are shown, and those do not change.
function refreshDetails() {
  const shown = colours.has(focused) ? focused : chosenRuns()[0]?.row.id;
  return refreshChosen(async (id, own) => (id === shown || !own.details) && { details: await ask(`/${id}`) });
}

// Each part has its own loop, so that a slow scheduler does not hold up the curves.
function loop(name, refresh) {
  let endPause = () => {};
  let isWoken = false;
  async function run() {
    for (;;) {
      isWoken = false;
      try {
        if (!document.hidden) {
          const hasMore = await refresh();
          isWoken ||= hasMore;
          complain(name, null);
          draw();
        }
      } catch (error) {
        complain(name, error.message);
      }
      const isLive = !problems.has("rows");
      byId("connection").className = isLive ? "live" : "";
      setText("connection", isLive ? "live" : "not connected");
      if (!isWoken) await new Promise((resolve) => setTimeout((endPause = resolve), ROUND_MS));
    }
  }
  return { run, wake() { isWoken = true; endPause(); } };
}

const rowsLoop = loop("rows", refreshRows);
const curvesLoop = loop("curves", refreshCurves);
const detailsLoop = loop("details", refreshDetails);
const darkness = matchMedia("(prefers-color-scheme: dark)");

const ACTIONS = {
  only: (id) => choose([id]),
  toggle: (id) => choose(colours.has(id) ? [...colours.keys()].filter((other) => other !== id) : [...colours.keys(), id]),
  focus: (id) => { focused = id; },
  overlay: () => choose(matchingRows().map((row) => row.id)),
  more: () => { listed += LISTED_AT_FIRST; },
};

document.addEventListener("click", (event) => {
  const target = event.target.closest("[data-action], #overlay, #more");
  if (!target) return;
  const { action = target.id, id } = target.dataset;
  ACTIONS[action](id);
  if (action === "toggle") target.checked = colours.has(id);
  draw();
  if (id) document.querySelector(`[data-action="${action}"][data-id="${id}"]`)?.focus();
  curvesLoop.wake();
  detailsLoop.wake();
});
document.addEventListener("input", draw);
darkness.addEventListener("change", draw);

if (start.frozen) {
  for (const [id, { row, curves, details }] of Object.entries(start.frozen)) {
    rows.set(id, row);
    loaded.set(id, { curves, details, read: 1 });
  }
  setText("connection", `as of ${formatMoment(start.written)}`);
  chooseAtFirst();
  draw();
} else {
  for (const each of [rowsLoop, curvesLoop, detailsLoop]) each.run();
}
