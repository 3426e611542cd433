// The list of runs, the table of those chosen, and the details of one.

const stateLabel = (state) => element("span", { className: `state ${state}` }, state);

function acting(node, action, id) {
  Object.assign(node.dataset, { action, id });
  return node;
}

function listItem(row, colour) {
  const box = element("input", { type: "checkbox", defaultChecked: Boolean(colour) });
  box.ariaLabel = `Overlay ${row.name}`;
  box.style.accentColor = colour ?? "";
  const done = element("span", {});
  done.style.width = `${100 * row.fraction}%`;
  const showsBar = row.fraction !== null && row.state !== "completed";
  const button = element(
    "button",
    { title: row.folder },
    element("span", { className: "line" },
      element("span", { className: "name clipped" }, row.name),
      stateLabel(row.state)),
    element("small", { className: "line" },
      element("span", { className: "clipped" }, row.sweep || formatMoment(row.created)),
      row.left ? `${row.left} left` : row.job),
    showsBar ? element("span", { className: `bar state ${row.state}` }, done) : null,
  );
  const properties = { className: colour ? "chosen" : "" };
  return element("li", properties, acting(box, "toggle", row.id), acting(button, "only", row.id));
}

function drawList(rows, shown, colours) {
  fill("runs", rows.slice(0, shown).map((row) => listItem(row, colours.get(row.id))));
  byId("more").hidden = rows.length <= shown;
  const count = (state) => rows.filter((row) => row.state === state).length;
  const active = ["running", "pending"].filter(count).map((state) => `${count(state)} ${state}`);
  setText("counts", [`${rows.length} run${rows.length === 1 ? "" : "s"}`, ...active].join(", "));
}

function drawSummary(runs, focused) {
  const header = ["Run", "State", "Iteration", "Loss", "Test accuracy", "Samples/s", "Ranks", "Attempts", "Time left"];
  const lines = runs.map(({ row, label, colour }) => {
    const swatch = element("span", { className: "swatch" });
    swatch.style.background = colour;
    const name = element("button", { className: "name clipped", title: "Show its details" }, swatch, label);
    const numbers = [row.loss, row.accuracy, row.throughput].map(formatNumber);
    const cells = [acting(name, "focus", row.id), stateLabel(row.state), row.steps, ...numbers];
    const className = runs.length > 1 && row.id === focused ? "focused" : "";
    return tableRow("td", [...cells, row.ranks, row.attempts, row.left], { className });
  });
  fill("summary", [tableRow("th", header), ...lines]);
}

// Side by side, with what differs at the top.
function drawSettings(runs) {
  const known = runs.filter((run) => run.details);
  const settings = known.map((run) => new Map(Object.entries(run.details.settings)));
  const lines = [...new Set(settings.flatMap((own) => [...own.keys()]))].map((key) => {
    const values = settings.map((own) => own.get(key));
    if (new Set(values).size > 1) return tableRow("td", [key, ...values], { className: "differs" });
    const shared = element("td", { colSpan: values.length }, values[0]);
    return element("tr", {}, element("td", {}, key), shared);
  });
  lines.sort((a, b) => b.className.length - a.className.length);
  fill("settings", [tableRow("th", ["Setting", ...known.map((run) => run.label)]), ...lines]);
}

function drawDetails({ label, details }) {
  byId("details").hidden = !details;
  if (!details) return;
  const log = byId("log");
  const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
  const follows = isAtEnd || byId("focused").textContent !== label;
  setText("focused", label);
  setText("why", details.why);
  fill("facts", details.facts.map(([name, text]) =>
    element("tr", {}, element("th", {}, name), element("td", {}, text))));
  const attempts = details.attempts.map((end) =>
    tableRow("td", [end.number, stateLabel(end.state), formatMoment(end.ended), end.iterations, end.summary]));
  const header = tableRow("th", ["Attempt", "End", "When", "Saved at", "Cause"]);
  fill("attempts", attempts.length ? [header, ...attempts] : []);
  if (follows) { // a reader who has scrolled up keeps the lines being read
    setText("log", details.log || "Nothing has been logged.");
    log.scrollTop = log.scrollHeight;
  }
}
