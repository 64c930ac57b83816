// What the runs' folders record: recipes, training logs and evaluations.

// The keys of `dlm eval` that say how good the samples are.
const QUALITIES = {
  pass_at_1: "pass@1", bleu: "BLEU", rouge1: "ROUGE-1", rouge2: "ROUGE-2", rougeL: "ROUGE-L", diversity: "diversity",
};
const COSTS = { nfe: "calls a sample", tokens_per_second: "tokens a second", first_token_seconds: "seconds to the first token" };
const COST_TITLES = { nfe: "calls", tokens_per_second: "speed", first_token_seconds: "latency" };

function comparison(runs) {
  const last = (run, key) => run.latest[key];
  const bestOf = (run, key) => {
    const values = run.evaluations.map((line) => line[key]).filter(Number.isFinite);
    return values.length > 0 ? Math.max(...values) : undefined;
  };
  const perplexity = (run) => {
    const value = last(run, "valid_perplexity");
    return value !== undefined && run.is_bound ? `≤ ${figure(value)}` : value;
  };
  const columns = [
    ["run", nameOf],
    ["method", (run) => run.method],
    ["parameters", (run) => run.parameters],
    ["steps", (run) => (run.step < run.steps ? `${figure(run.step)} of ${figure(run.steps)}` : run.step)],
    ["training loss", (run) => last(run, "loss")],
    ["validation perplexity", perplexity],
    ["validation loss", (run) => last(run, "valid_loss")],
    ...Object.entries(QUALITIES).map(([key, name]) => [`best ${name}`, (run) => bestOf(run, key)]),
  ].filter(([, cell]) => runs.some((run) => cell(run) !== undefined));

  const recipes = runs.map((run) => new Map(run.recipe));
  const keys = distinct(recipes.flatMap((recipe) => [...recipe.keys()]));
  const valuesOf = (key) => distinct(recipes.filter((recipe) => recipe.has(key)).map((recipe) => recipe.get(key)));
  const differs = (key) => valuesOf(key).length > 1;
  const value = (text) => html("bdi", { class: "value" }, text ?? "–");
  return [
    card("", table(columns.map(([name]) => name), runs.map((run) => columns.map(([, cell]) => cell(run))))),
    keys.some(differs) && card("Keys that differ", table(["key", ...runs.map(nameOf)],
      keys.filter(differs).map((key) => [key, ...recipes.map((recipe) => value(recipe.get(key)))]))),
    html("details", {},
      html("summary", {}, runs.length > 1 ? "The other keys" : "The recipe"),
      card("", table(["key", "value"], keys.filter((key) => !differs(key)).map((key) => [key, value(valuesOf(key)[0])])))),
  ];
}

function training(runs) {
  const keys = distinct(runs.flatMap((run) => Object.keys(run.curves)));
  if (keys.length === 0) return card("", note("No step has been logged yet."));
  const names = { loss: "training loss", valid_perplexity: "validation perplexity", valid_loss: "validation loss" };
  const plot = (height) => (key) => {
    const name = names[key] ?? key.replaceAll("_", " ");
    const series = runs.map((run) => ({ label: run.name, colour: run.colour, points: run.curves[key] ?? [] }));
    const log = key === "learning_rate" || key === "tokens_per_second" ? { log: false, zero: true } : {};
    return card(name[0].toUpperCase() + name.slice(1),
      chart(series, { name: "step", log: false, zero: true, margin: 0.01 }, { name, ...log }, height));
  };
  const main = Object.keys(names).filter((key) => keys.includes(key));
  const others = keys.filter((key) => !main.includes(key) && key !== "valid_nats");
  return [
    runs.length > 1 && legend(runs.map(nameOf)),
    grid(main.map(plot(280))),
    html("details", {}, html("summary", {}, "The loss's terms, gradient norm, learning rate and speed"),
      grid(others.map(plot(190)), "three")),
  ];
}

function quality(runs) {
  const lines = runs.flatMap((run) => run.evaluations.map((line) => ({ run, line })));
  const present = (names) => Object.keys(names).filter((key) => lines.some(({ line }) => Number.isFinite(line[key])));
  const absent = runs.filter((run) => !run.evaluations.some((line) => Number.isFinite(line.nfe)));
  const advice = absent.length > 0 && card("", absent.map((run) =>
    note(nameOf(run), " has no saved evaluation of its samples. This makes one: ", html("code", {}, run.evaluate))));
  if (lines.length === 0) return advice;

  const samplers = distinct(lines.map(({ line }) => line.sampler));
  const several = distinct(lines.map(({ run }) => run)).length > 1;
  const settings = (line) => Object.entries(line)
    .filter(([key]) => key.startsWith("sample."))
    .filter(([key]) => key !== "sample.sampler")
    .map(([key, value]) => `${key.replace("sample.", "")} ${figure(value)}`).join(", ");
  // A line joins the settings of one sampler, on the same weights and the same number of samples.
  const seriesOf = (cost, key) => runs.flatMap((run) => {
    const usable = run.evaluations.filter((line) => Number.isFinite(line[cost]) && Number.isFinite(line[key]));
    const group = (line) => JSON.stringify([line.sampler, line.step, line.batch, line.nfe_protocol]);
    return distinct(usable.map(group)).map((name) => {
      const members = usable.filter((line) => group(line) === name), { sampler } = members[0];
      const points = members.map((line) =>
        Object.assign([line[cost], line[key]], { label: [settings(line), `step ${figure(line.step)}`].filter(Boolean).join(", ") }));
      const mark = samplers.indexOf(sampler);
      return {
        label: several ? `${run.name}: ${figure(sampler)}` : figure(sampler), mark, dots: true,
        colour: several ? run.colour : colour(mark), points: points.sort((a, b) => a[0] - b[0]),
      };
    });
  });
  const plots = (key) => {
    const name = QUALITIES[key], costs = present(COSTS).filter((cost) => seriesOf(cost, key).length > 0);
    const labelled = new Map(costs.flatMap((cost) => seriesOf(cost, key)).map((one) => [one.label, one]));
    return [
      legend([...labelled.values()].map(markKey)),
      grid(costs.map((cost) => card(`${name} against ${COST_TITLES[cost]}`,
        chart(seriesOf(cost, key), { name: COSTS[cost], zero: true }, { name, log: false, margin: 0.08 }))), "three"),
    ];
  };

  const names = { step: "step", batch: "batch", perplexity: "perplexity", ...QUALITIES, ...COSTS }, shown = present(names);
  const cell = (line, key) => key === "perplexity" && line.perplexity_is_bound ? `≤ ${figure(line[key])}` : line[key];
  return [
    present(QUALITIES).length > 0 && chooser(present(QUALITIES), (key) => QUALITIES[key], plots),
    card("", table(["run", "sampler", "settings", ...shown.map((key) => names[key])],
      lines.map(({ run, line }) => [nameOf(run), line.sampler, settings(line), ...shown.map((key) => cell(line, key))]))),
    advice,
  ];
}
