// The page's building blocks. Strings become text nodes and never markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== undefined) node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child || child === 0) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const sum = (values) => values.reduce((total, value) => total + value, 0);
const distinct = (values) => [...new Set(values)];
const colour = (index) => `var(--c${index % 8})`;
const noiseColour = (u) => `color-mix(in oklab, var(--noise) ${100 * u}%, var(--clean))`;

function figure(value) {
  if (typeof value !== "number") return value === undefined || value === null ? "–" : String(value);
  const size = Math.abs(value);
  if (size >= 1e12 || (size < 1e-3 && size > 0)) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: 4 });
}
const counted = (count, noun) => `${figure(count)} ${noun}${count === 1 ? "" : "s"}`;

const keyed = (background, label) =>
  html("span", {}, html("span", { class: "swatch", style: `background:${background}` }), html("bdi", {}, label));
const noiseKey = (from, to) => html("span", {}, from, html("span", { class: "swatch ramp" }), to);
const nameOf = (run) => keyed(run.colour, run.name);
const legend = (...items) => html("div", { class: "legend" }, items);
const note = (...words) => html("p", { class: "soft small" }, words);
const card = (title, ...body) => html("div", { class: "card" }, title && html("h3", {}, title), body);
const grid = (cards, kind = "") => html("div", { class: `grid ${kind}` }, cards);

// Columns that hold numbers are set to the right.
function table(headings, rows) {
  const isFigure = (cell) => typeof cell === "number" || (typeof cell === "string" && /^[≤\d]/.test(cell));
  const kinds = headings.map((_, i) => (rows.some((row) => isFigure(row[i])) ? "figure" : undefined));
  const line = (tag, cells) =>
    html("tr", {}, cells.map((cell, i) => html(tag, { class: kinds[i] }, cell instanceof Node ? cell : figure(cell))));
  return html("div", { class: "scroll" },
    html("table", { class: "facts" },
      html("thead", {}, line("th", headings)),
      html("tbody", {}, rows.map((row) => line("td", row)))));
}

// Buttons, and below them what `draw` makes of the chosen option.
function chooser(options, label, draw) {
  const view = html("div");
  const choose = (chosen) => {
    buttons.forEach((button, i) => button.setAttribute("aria-pressed", i === chosen));
    view.replaceChildren();
    fill(view, {}, [draw(options[chosen])]);
  };
  const buttons = options.map((option, i) => html("button", { onclick: () => choose(i) }, label(option)));
  choose(0);
  return [options.length > 1 && html("div", { class: "choices" }, buttons), view];
}

// Draws again whenever the width changes, so that type stays the same size on any screen.
function fitted(draw) {
  const box = html("div", { class: "plot" });
  let width = 0;
  const redraw = () => {
    if (box.clientWidth === width || box.clientWidth === 0) return;
    width = box.clientWidth;
    box.replaceChildren(...[draw(width)].flat());
  };
  queueMicrotask(redraw);
  new ResizeObserver(() => requestAnimationFrame(redraw)).observe(box);
  return box;
}
