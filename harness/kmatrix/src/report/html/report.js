"use strict";
// Text from a run only ever becomes text nodes. The filters live in the address, after the #.
const byId = (id) => document.getElementById(id);
const { cells, outcomes, texts } = JSON.parse(byId("data").textContent);
const FILTERS = ["cell", "outcome", "name"];
const TESTS_PER_PAGE = 50;
const TABLES_PER_PAGE = 20;

const [bad, good] = [[], []];
for (const cell of cells) {
  for (const [name, outcome, seconds, gist, message, output, rerun, log, artifacts, metrics] of cell.tests.splice(0)) {
    const test = { cell, name, outcome: outcomes[outcome], seconds, gist, message, output, rerun, log, artifacts, metrics };
    (test.outcome.isBad ? bad : good).push(test);
  }
}
const tests = bad.concat(good);

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

/** A disclosure whose content is made when it first opens. */
function folded(className, summary, content) {
  const details = make("details", { className }, make("summary", {}, ...summary));
  details.addEventListener("toggle", () => details.append(make("div", { className: "body" }, ...content())), { once: true });
  return details;
}

function paged(parent, items, size, render, from = 0) {
  const shown = items.slice(from, from + size).map(render);
  parent.append(...shown);
  const left = items.length - from - size;
  if (left > 0) {
    const more = make("button", { type: "button" }, `Show more (${left} left)`);
    more.onclick = () => {
      more.remove();
      paged(parent, items, size * 2, render, from + size)[0].querySelector("summary, [tabindex]").focus();
    };
    parent.append(more);
  }
  return shown;
}

const block = (text, className = "") => make("pre", { tabIndex: 0, className }, texts[text]);
const titled = (title, text, className) => (text ? [make("h3", {}, title), block(text, className)] : []);
const fileLink = (path, label) =>
  make("p", {}, make("a", { href: "./" + path.split("/").map(encodeURIComponent).join("/") }, label));
const facts = (pairs) => make("dl", {}, ...pairs.flatMap(([name, value]) => [make("dt", {}, name), make("dd", {}, value)]));

function logsOf(cell) {
  const log = (title, text, file) =>
    text && folded("", [title], () => [block(text), file && fileLink(`${cell.folder}/${file}`, `All of ${file}`)]);
  return [
    log("Console", cell.console, "console.log"),
    log("Kernel log", cell.kernelLog, "kernel.log"),
    log("Command that booted it", cell.command),
  ];
}

function testRow(test) {
  const { cell, outcome } = test;
  const [className, mark] = outcome.isBad ? ["bad", "✗"] : outcome.name === "pass" ? ["good", "✓"] : ["quiet", "–"];
  const summary = [
    make("span", { className: `outcome ${className}` }, make("span", { ariaHidden: "true" }, `${mark} `), outcome.name),
    make("span", { className: "name" }, texts[test.name]),
    make("span", { className: "quiet" }, `${cell.id} · ${test.seconds.toFixed(2)}s`),
    test.gist && make("span", { className: "gist" }, texts[test.gist]),
  ];
  return folded("row", summary, () => [
    ...titled(outcome.name === "splat" ? "Splat" : "Message", test.message),
    ...titled("Output", test.output),
    !test.output && make("p", { className: "quiet" }, "No output is recorded here."),
    test.log && fileLink(cell.folder + texts[test.log], "The log file"),
    test.artifacts && fileLink(cell.folder + texts[test.artifacts], "Artifacts"),
    facts(test.metrics.map(([name, value]) => [texts[name], String(value)])),
    ...titled("Rerun", test.rerun, "command"),
    ...logsOf(cell),
  ]);
}

/** One test's metrics: a row for each metric and machine, a column for each kernel. */
function metricTable([name, results]) {
  const kernels = [...new Set(cells.map((cell) => cell.kernel))].filter((kernel) => results.some((test) => test.cell.kernel === kernel));
  const rows = new Map();
  for (const { cell, metrics } of results) {
    for (const [metric, value] of metrics) {
      const key = `${texts[metric]}\0${cell.machine}`;
      if (!rows.has(key)) rows.set(key, new Map());
      rows.get(key).set(cell.kernel, value);
    }
  }
  const table = make("table", {}, make("caption", {}, texts[name]));
  table.append(make("tr", {}, ...["metric", "machine", ...kernels].map((title, index) =>
    make("th", { scope: "col", className: index > 1 ? "number" : "" }, title))));
  for (const key of [...rows.keys()].sort()) {
    let previous;
    const field = (kernel) => {
      const value = rows.get(key).get(kernel);
      const move = value > previous ? "▲ " : value < previous ? "▼ " : "";
      previous = value ?? previous;
      return make("td", { className: "number" }, make("small", {}, move), String(value ?? "–"));
    };
    table.append(make("tr", {}, ...key.split("\0").map((title) => make("th", { scope: "row" }, title)), ...kernels.map(field)));
  }
  return make("div", { className: "scroll", tabIndex: 0 }, table);
}

function show() {
  const [id, outcome, name] = FILTERS.map((filter) => byId(filter).value);
  const cell = cells.find((cell) => cell.id === id);
  const part = name.trim().toLowerCase();
  const known = [];
  const has = (text) => (known[text] ??= texts[text].toLowerCase().includes(part));
  const chosen = tests.filter((test) =>
    (!cell || test.cell === cell) && has(test.name) &&
    (!outcome || outcome === test.outcome.name || (outcome === "bad" && test.outcome.isBad)));
  byId("count").value = `${chosen.length} of ${tests.length} results`;
  byId("about").replaceChildren(...(cell ? [facts(cell.facts), ...logsOf(cell)].filter(Boolean) : []));
  byId("list").replaceChildren();
  paged(byId("list"), chosen, TESTS_PER_PAGE, testRow);

  // Metrics are for comparing kernels, so only the name narrows them.
  const measured = new Map();
  for (const test of tests) {
    if (test.metrics.length && (has(test.name) || test.metrics.some(([metric]) => has(metric)))) {
      if (!measured.has(test.name)) measured.set(test.name, []);
      measured.get(test.name).push(test);
    }
  }
  byId("metrics").hidden = !measured.size;
  byId("tables").replaceChildren();
  paged(byId("tables"), [...measured], TABLES_PER_PAGE, metricTable);
}

function follow() {
  const wanted = new URLSearchParams(location.hash.slice(1));
  for (const filter of FILTERS) byId(filter).value = wanted.get(filter) ?? "";
  show();
  if (FILTERS.some((filter) => wanted.has(filter))) {
    byId("tests-title").focus();
    byId("tests").scrollIntoView();
  }
}

for (const { name } of outcomes) byId("outcome").append(make("option", {}, name));
for (const filter of FILTERS) {
  byId(filter).addEventListener("input", () => {
    const set = FILTERS.map((filter) => [filter, byId(filter).value]).filter(([, value]) => value);
    show();
    history.replaceState(null, "", `#${new URLSearchParams(set)}`);
  });
}
addEventListener("hashchange", follow);
// A link to where the address already points changes nothing in it.
addEventListener("click", (event) => {
  if (event.target.closest("a")?.getAttribute("href") === location.hash) follow();
});
addEventListener("keydown", (event) => {
  if (event.key === "/" && event.target !== byId("name")) {
    event.preventDefault();
    byId("name").focus();
  }
});
follow();
