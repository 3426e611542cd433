// One chart a metric, with a line for each chosen run.

const TITLES = new Map([
  ["train/loss", "Training loss"],
  ["test/accuracy", "Test accuracy"],
  ["test/loss", "Test loss"],
  ["train/lr", "Learning rate"],
  ["train/samples_per_second", "Throughput, samples a second"],
  ["train/staleness", "Gradient staleness"],
  ["test/accuracy_top5", "Test accuracy, top 5"],
]);
const CHARTS_AT_FIRST = 6;
const MARKED_POINTS = 40;
const PLOT_CONFIG = {
  responsive: true,
  displaylogo: false,
  showTips: false,
  modeBarButtons: [["toImage", "zoom2d", "pan2d", "autoScale2d"]],
  toImageButtonOptions: { format: "svg", width: 720, height: 420 },
};
const charts = new Map();

const curveKey = (curve) => `${curve.phase}/${curve.metric}`;

// Plotly reads some tags in a label.
const asPlainLabel = (text) =>
  text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// A moving average that is not dragged towards zero at its start.
function smoothed(values, weight) {
  let mean = 0;
  let total = 0;
  return values.map((value) => {
    if (value === null) return null;
    total = total * weight + 1;
    mean += (value - mean) / total; // in this form a constant stays exactly constant
    return mean;
  });
}

function tracesOf(run, curve, options) {
  const x = curve[options.axis];
  const isSparse = x.length <= MARKED_POINTS;
  const isNoisy = curve.phase === "train" && curve.metric !== "lr" && !isSparse;
  const weight = isNoisy ? options.smoothing : 0;
  const backdrop = { x, mode: "lines", hoverinfo: "skip", line: { width: 0 } };
  const traces = [];
  if (curve.low) {
    const band = { fill: "tonexty", fillcolor: `${run.colour}26` };
    traces.push({ ...backdrop, y: curve.low }, { ...backdrop, y: curve.high, ...band });
  } else if (weight) {
    traces.push({ ...backdrop, y: curve.value, line: { width: 1, color: `${run.colour}40` } });
  }
  traces.push({
    x,
    y: weight ? smoothed(curve.value, weight) : curve.value,
    name: asPlainLabel(run.label),
    mode: isSparse ? "lines+markers" : "lines",
    line: { width: 1.8, color: run.colour },
    marker: { size: 4 },
    yhoverformat: ".5~g",
  });
  return traces;
}

function layoutOf(key, options) {
  const style = getComputedStyle(document.body);
  const colour = (name) => style.getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--line"), zeroline: false, automargin: true };
  const isLogarithmic = options.logarithmic && /loss|\/lr$/.test(key);
  const unit = options.axis === "seconds" ? "running time, s" : "iteration";
  return {
    uirevision: `${options.axis} ${isLogarithmic}`, // new points keep the reader's zoom
    margin: { l: 48, r: 12, t: 10, b: 38 },
    font: { family: style.fontFamily, size: 11, color: colour("--faint") },
    paper_bgcolor: colour("--card"),
    plot_bgcolor: colour("--card"),
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { namelength: 48, bgcolor: colour("--card"), font: { color: colour("--ink") } },
    xaxis: { ...axis, type: "linear", title: { text: unit, standoff: 6 } },
    yaxis: { ...axis, type: isLogarithmic ? "log" : "linear", exponentformat: "e", minorloglabels: "complete" },
  };
}

function chartKeys(runs, options) {
  const present = new Set(runs.flatMap((run) => run.curves.map(curveKey)));
  const keys = [...new Set([...TITLES.keys(), ...present])].filter((key) => present.has(key));
  return options.everything ? keys : keys.slice(0, CHARTS_AT_FIRST);
}

function drawCharts(runs, options) {
  const keys = chartKeys(runs, options);
  for (const [key, card] of charts) {
    if (keys.includes(key)) continue;
    Plotly.purge(card.lastChild);
    card.remove();
    charts.delete(key);
  }
  keys.forEach((key, index) => {
    if (!charts.has(key)) {
      const title = element("h2", {}, TITLES.get(key) ?? key.replace("/", ": "));
      const plot = element("div", { className: "plot" });
      plot.dataset.key = key;
      charts.set(key, byId("charts").appendChild(element("section", { className: "card" }, title, plot)));
    }
    charts.get(key).style.order = index;
  });
  for (const key of keys) {
    const traces = runs.flatMap((run) =>
      run.curves.filter((curve) => curveKey(curve) === key).flatMap((curve) => tracesOf(run, curve, options)),
    );
    Plotly.react(charts.get(key).lastChild, traces, layoutOf(key, options), PLOT_CONFIG);
  }
}
