// How a run's method works and what it costs. The program computes every number here from the model itself.

function schedules(runs) {
  const having = runs.filter((run) => run.schedule);
  if (having.length === 0) return card("", note("No method here has a noise schedule to draw."));
  return grid(distinct(having.map((run) => run.schedule.title)).map((title) => {
    const alike = having.filter((run) => run.schedule.title === title), { x, y } = alike[0].schedule;
    const series = alike.flatMap(({ name, colour, schedule }) => [
      { label: `${name}, before training`, colour, points: schedule.initial ?? [], dashed: true },
      { label: name, colour, points: schedule.points ?? [] },
    ]);
    return card(title,
      chart(series, { name: x, log: false, margin: 0 }, { name: y, log: false }),
      legend(alike.map(nameOf), alike.some((run) => run.schedule.initial) && html("span", {}, "dashed: before training")));
  }));
}

// A grid of cells, each with a colour or none. A band [name, count] labels a stretch of rows or columns.
function matrix(cells, rowBands, columnBands, describe) {
  const rows = cells.length, columns = cells[0].length, left = 22, top = 20;
  return fitted((width) => {
    const height = Math.min(width - left, 380), across = (width - left) / columns, down = height / rows;
    const gap = Math.min(across, down) > 5 ? 1 : 0;
    const labels = (bands, size, place) => bands.map(([name, count], i) => {
      const start = sum(bands.slice(0, i).map((band) => band[1])) * size;
      const fits = count * size > 7 * name.length;
      return count > 0 && svg("g", { transform: place(start) },
        svg("line", { x1: 1, x2: count * size - 2, y1: -4, y2: -4, stroke: "var(--soft)" }),
        fits && svg("text", { x: (count * size) / 2, y: -9, "text-anchor": "middle" }, name));
    });
    const squares = cells.map((row, i) => row.map((paint, j) =>
      svg("rect", {
        x: left + j * across, y: top + i * down, width: across - gap, height: down - gap,
        style: `fill:${paint ?? "var(--wash)"}`,
      }, svg("title", {}, describe(i, j)))));
    return svg("svg", { height: top + height, "shape-rendering": "crispEdges" },
      labels(columnBands, across, (start) => `translate(${left + start},${top})`),
      labels([...rowBands].reverse(), down, (start) => `translate(${left},${top + height - start}) rotate(-90)`),
      squares);
  });
}

function maskCard({ prompt, clean, noisy, visible, remark }) {
  const bands = [["prompt", prompt], ["clean", clean - prompt], ["noisy", noisy]];
  const name = (i) => (i < clean ? `token ${i + 1}` : `noisy token ${i - clean + prompt + 1}`);
  const cells = visible.map(([prefix, begin, end]) => visible.map((_, key) =>
    key < prefix || (key >= begin && key < end) ? (key < clean ? "var(--clean)" : "var(--noise)") : null));
  return card("Attention mask in training",
    matrix(cells, bands, bands, (i, j) => `${name(i)} ${cells[i][j] ? "sees" : "does not see"} ${name(j)}`),
    legend(clean > 0 && keyed("var(--clean)", "sees a clean key"), noisy > 0 && keyed("var(--noise)", "sees a noisy key")),
    note("A row is a query and a column a key. ", prompt > 0 && `The first ${prompt} are the prompt. `, remark));
}

function ladderCard({ times, remark }) {
  const cells = times.map((row) => row.map((u) => (u === 1 ? null : noiseColour(u))));
  return card("Clock ladder",
    matrix(cells, [["← generation", times.length]], [["position →", times[0].length]],
      (i, j) => `token ${j + 1} at t = ${figure(1 - i / (times.length - 1))}: u = ${figure(times[i][j])}`),
    legend(noiseKey("u: clean", "noise"), keyed("var(--wash)", "not started")),
    note("Each position's noise time u, as generation runs from top to bottom. ", remark));
}

function profile(run) {
  if (!run.profile) return card("", note(run.no_profile));
  const { summary, seconds, ops } = run.profile;
  const memory = run.profile.memory.slice(0, 8), others = run.profile.memory.slice(8);
  if (others.length > 0) memory.push([counted(others.length, "other"), sum(others.map(([, bytes]) => bytes))]);
  const bar = (part, most) => html("span", { class: "bar", style: `width:${(100 * part) / most}%` });
  const rounded = (value, digits) => (value > 0 ? value.toFixed(digits) : undefined);
  const total = sum(ops.map((op) => op.seconds));
  const slowest = Math.max(...ops.map((op) => op.seconds)), largest = Math.max(...memory.map(([, bytes]) => bytes));
  return [
    card(`A training step takes ${figure(1000 * seconds)} ms`,
      note(summary),
      table(["op", "", "% of the step", "ms", "calls", "GFLOP/s", "GB/s", "% of the roofline"], ops.map((op) => [
        op.op, bar(op.seconds, slowest), rounded((100 * op.seconds) / total, 1), rounded(1000 * op.seconds, 2), op.calls,
        rounded(op.flops / op.seconds / 1e9, 1), rounded(op.bytes / op.seconds / 1e9, 1),
        rounded((100 * op.roof_seconds) / op.seconds, 0),
      ]))),
    memory.length > 0 && card("Memory at its peak",
      table(["owner", "", "MiB"], memory.map(([owner, bytes]) => [owner, bar(bytes, largest), rounded(bytes / 2 ** 20, 2)]))),
  ];
}
