// Line charts. A point is [x, y] or [x, y, least y, most y], and may carry a `label`.

const spansDecades = (values) => values.every((v) => v > 0) && Math.max(...values) > 20 * Math.min(...values);

// Maps the values' range onto [from, to], with about `wanted` round ticks.
function scale(values, from, to, wanted, { log = spansDecades(values), zero = false, margin = 0.04 }) {
  const warp = log ? Math.log10 : (v) => v;
  let low = warp(Math.min(...values, ...(zero && !log ? [0] : [])));
  let high = warp(Math.max(...values));
  const slack = high - low > 1e-9 * Math.abs(high) ? margin * (high - low) : 0.1 * Math.abs(high) || 1;
  if (log || low !== 0) low -= slack;
  high += slack;

  const multiples = (step) => {
    const first = Math.ceil(low / step);
    return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
  };
  let ticks;
  if (!log) {
    const rough = (high - low) / wanted, power = 10 ** Math.floor(Math.log10(rough));
    ticks = multiples(power * [1, 2, 5, 10].find((m) => m * power >= 0.8 * rough));
  } else if (high - low > wanted / 2) {
    ticks = multiples(Math.ceil((high - low) / wanted)).map((power) => 10 ** power);
  } else {
    const powers = Array.from({ length: Math.ceil(high - low) + 1 }, (_, i) => 10 ** (Math.floor(low) + i));
    ticks = powers.flatMap((p) => [p, 2 * p, 5 * p]).filter((v) => warp(v) >= low && warp(v) <= high);
  }
  return { ticks, at: (v) => from + ((warp(v) - low) / (high - low)) * (to - from) };
}

function tickLabel(value) {
  const size = Math.abs(value);
  return size >= 1e4 && size < 1e12
    ? value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 })
    : figure(value);
}

// A series is { label, colour, points, dashed, dots, mark }. `x` and `y` are the options of `scale`, and a name.
function chart(series, x, y, height = 250) {
  series = series.filter((one) => one.points.length > 0);
  const all = series.flatMap((one) => one.points);
  return fitted((width) => {
    const left = 50, right = width - 12, top = 8, bottom = height - 36;
    const xs = scale(all.map((p) => p[0]), left, right, width / 90, x);
    const ys = scale(all.flatMap((p) => p.slice(1)), bottom, top, height / 50, y);
    const place = (p, column = 1) => `${xs.at(p[0]).toFixed(1)},${ys.at(p[column]).toFixed(1)}`;

    const axes = [
      ys.ticks.map((v) => [
        svg("line", { class: "gridline", x1: left, x2: right, y1: ys.at(v), y2: ys.at(v) }),
        svg("text", { x: left - 7, y: ys.at(v) + 4, "text-anchor": "end" }, tickLabel(v)),
      ]),
      xs.ticks.map((v) => [
        svg("line", { class: "gridline", x1: xs.at(v), x2: xs.at(v), y1: top, y2: bottom + 3 }),
        svg("text", { x: xs.at(v), y: bottom + 16, "text-anchor": "middle" }, tickLabel(v)),
      ]),
      svg("text", { x: (left + right) / 2, y: height - 3, "text-anchor": "middle" }, x.name),
    ];
    const lines = series.map(({ points, colour, dashed, dots, mark }) =>
      svg("g", { style: `color:${colour}`, fill: "currentColor" },
        points[0].length > 2 && svg("polygon", {
          opacity: 0.16, points: [...points.map((p) => place(p, 2)), ...points.map((p) => place(p, 3)).reverse()].join(" "),
        }),
        svg("polyline", {
          points: points.map((p) => place(p)).join(" "), fill: "none", stroke: "currentColor",
          "stroke-width": 1.7, "stroke-linejoin": "round", "stroke-dasharray": dashed ? "4 4" : undefined,
        }),
        (dots || points.length < 25) && points.map((p) => svg("path", { d: MARKS[(mark ?? 0) % MARKS.length], transform: `translate(${place(p)})` }))));

    const tip = html("div", { class: "tip", hidden: "" });
    const ring = svg("circle", { r: 6, fill: "none", stroke: "var(--ink)", visibility: "hidden" });
    const point = (event) => {
      const box = picture.getBoundingClientRect();
      const distance = ([, p]) => Math.hypot(xs.at(p[0]) - event.clientX + box.left, ys.at(p[1]) - event.clientY + box.top);
      const [one, p] = series
        .flatMap((each) => each.points.map((q) => [each, q]))
        .reduce((best, next) => (distance(next) < distance(best) ? next : best));
      fill(ring, { transform: `translate(${place(p)})`, visibility: "visible" }, []);
      tip.replaceChildren(keyed(one.colour, [one.label, p.label].filter(Boolean).join(", ")),
        html("div", {}, `${y.name} `, html("b", {}, figure(p[1]))), html("div", {}, `${x.name} ${figure(p[0])}`));
      tip.hidden = false;
      const side = xs.at(p[0]) < width / 2 ? `left:${xs.at(p[0]) + 12}px` : `right:${width - xs.at(p[0]) + 12}px`;
      tip.style.cssText = `${side};top:${Math.min(ys.at(p[1]), height - 76)}px`;
    };
    const leave = () => {
      tip.hidden = true;
      ring.setAttribute("visibility", "hidden");
    };
    const picture = svg("svg", {
      height, role: "img", "aria-label": `${y.name} against ${x.name}`, onpointermove: point, onpointerleave: leave,
    }, axes, lines, ring);
    return [picture, tip];
  });
}

const MARKS = ["M-3.5,0a3.5,3.5 0 1,0 7,0a3.5,3.5 0 1,0 -7,0", "M-4,-4h8v8h-8z", "M0,-5.5l5,9h-10z", "M0,-5.5l5.5,5.5l-5.5,5.5l-5.5,-5.5z"];
const markKey = ({ colour, mark, label }) =>
  html("span", {},
    svg("svg", { class: "swatch", viewBox: "-5.5 -5.5 11 11", style: `fill:${colour}` }, svg("path", { d: MARKS[mark % MARKS.length] })),
    html("bdi", {}, label));
