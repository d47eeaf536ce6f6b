"use strict";

const { runs, panels } = JSON.parse(document.getElementById("data").textContent);
const filters = document.getElementById("filters");
const COLOURS = ["#2563eb", "#ea7317", "#15935a", "#c2308c", "#7a4fd3", "#0e9bb5", "#9a7b0a", "#6b7280"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash", "longdashdot"];

// Plotly renders HTML tags in a line's name, links included, so names are escaped.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function limits(low, high) {
  const read = (name, absent) => (filters.elements[name].value === "" ? absent : Number(filters.elements[name].value));
  return [read(low, -Infinity), read(high, Infinity)];
}

const within = (value, [low, high]) => !(value < low || value > high);

function trace(panel, line, steps) {
  const metric = [...new Set(panel.lines.map((other) => other.name))].indexOf(line.name);
  const run = runs.findIndex(({ name }) => name === line.run);
  const overlaid = runs.length > 1;
  const kept = (values) => values.filter((_, place) => within(line.steps[place], steps));
  const reach = (bounds) => kept(bounds.map((bound, place) => Math.abs(bound - line.values[place])));
  let shownAtFirst = panel.is_evaluation ? 3 : 6;
  if (overlaid) shownAtFirst = 1;
  return {
    name: plain(overlaid ? `${line.run}: ${line.name}` : line.name),
    x: kept(line.steps),
    y: kept(line.values),
    mode: panel.is_evaluation || kept(line.steps).length < 3 ? "lines+markers" : "lines",
    line: {
      width: 1.5,
      color: COLOURS[(overlaid ? run : metric) % COLOURS.length],
      dash: overlaid ? DASHES[metric % DASHES.length] : "solid",
    },
    error_y: { visible: panel.is_evaluation, symmetric: false, thickness: 1, array: reach(line.highs), arrayminus: reach(line.lows) },
    visible: metric < shownAtFirst ? true : "legendonly",
  };
}

function drawPanel(panel, title, steps) {
  const box = Object.assign(document.createElement("div"), { className: "panel" });
  const plot = document.createElement("div");
  box.append(Object.assign(document.createElement("h3"), { textContent: title }), plot);
  document.getElementById("panels").append(box);
  const ends = runs.flatMap((run) => run.stage_ends).filter((step) => within(step, steps));
  const stageMarker = (x) => ({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line: { dash: "dot", width: 1, color: "#9aa3b2" } });
  const layout = {
    margin: { l: 44, r: 12, t: 8, b: 24 },
    font: { family: "system-ui, sans-serif", size: 11 },
    showlegend: true,
    legend: { orientation: "h", y: -0.14, maxheight: 0.25 },
    hovermode: "x unified",
    xaxis: { zeroline: false },
    yaxis: { rangemode: "tozero" },
    shapes: ends.map(stageMarker),
  };
  return () => Plotly.newPlot(plot, panel.lines.map((line) => trace(panel, line, steps)), layout, { responsive: true, displayModeBar: false });
}

function drawCurves() {
  const container = document.getElementById("panels");
  container.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.purge(plot));
  container.replaceChildren();
  // With only one source, its panels show all that the whole run's would, and more.
  const sources = new Set(panels.map((panel) => panel.source).filter(Boolean));
  const source = filters.elements.source.value || (sources.size === 1 ? [...sources][0] : "");
  const steps = limits("firstStep", "lastStep");
  const selected = panels.filter((panel) => panel.source === source);
  const shared = source ? panels.filter((panel) => panel.is_of_all_sources) : [];
  const suffix = sources.size > 1 ? ", all sources" : "";
  // Plotly measures its box, so all boxes are laid out first.
  [...selected.map((panel) => drawPanel(panel, panel.title, steps)), ...shared.map((panel) => drawPanel(panel, panel.title + suffix, steps))]
    .forEach((draw) => draw());
}

function filterCards() {
  const source = filters.elements.source.value;
  const steps = limits("firstStep", "lastStep");
  const rewards = limits("leastReward", "mostReward");
  for (const section of document.querySelectorAll("#held-out, #groups")) {
    const cards = [...section.querySelectorAll(".card")];
    for (const card of cards) {
      const { step, reward } = card.dataset;
      card.hidden = !((!source || card.dataset.source === source) && within(Number(step), steps) && within(Number(reward), rewards));
    }
    section.querySelector(".count").textContent = `${cards.filter((card) => !card.hidden).length} of ${cards.length} shown.`;
  }
}

filters.addEventListener("input", (event) => {
  filterCards();
  if (!event.target.name.endsWith("Reward")) drawCurves();
});
filters.addEventListener("submit", (event) => event.preventDefault());
// In a notebook's frame, following an anchor would load the notebook's own address.
for (const link of filters.querySelectorAll("a")) {
  link.addEventListener("click", (event) => {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  });
}
filterCards();
drawCurves();
