// What the runs' folders record: recipes, training logs and evaluations.

// The keys of `dlm eval` that say how good the samples are.
const QUALITIES = {
  pass_at_1: "pass@1", bleu: "BLEU", rouge1: "ROUGE-1", rouge2: "ROUGE-2", rougeL: "ROUGE-L", diversity: "diversity",
};
const COSTS = { nfe: "calls a sample", tokens_per_second: "tokens a second", first_token_seconds: "seconds to the first token" };
const COST_TITLES = { nfe: "calls", tokens_per_second: "speed", first_token_seconds: "latency" };

const LIKELIHOODS = {
  perplexity: "perplexity", next_token_perplexity: "next-token perplexity", bits_per_byte: "bits a byte",
};
const CAVEATS = {
  rows_seen_in_training: "rows seen in training", sources_seen_in_training: "sources seen in training",
  sources_cut: "sources cut", targets_cut: "targets cut", records_dropped: "records dropped",
};

const savedLines = (runs) => runs.flatMap((run) => run.evaluations.map((line) => ({ run, line })));
const isCopy = (line) => line.sampler === "copy";
// Two scores can be compared if this is equal.
const basisOf = ({ line }, key) => line[`${key}_basis`];
const dataOf = (line) => (line.data_hash ? `${line.data} (${String(line.data_hash).slice(0, 8)})` : "not recorded");
// Without the hash, which `dataOf` shows.
const variantOf = (line, key) => String(line[`${key}_basis`] ?? "").replace(/( of|,) data \w+$/, "");
const caveatsOf = (line) => Object.entries(CAVEATS)
  .filter(([key]) => line[key] > 0 || (line[key] === null && key === "rows_seen_in_training"))
  .map(([key, name]) => `${name}: ${line[key] === null ? "unknown" : figure(line[key])}`).join(", ");

function withError(line, key) {
  if (!Number.isFinite(line[key])) return undefined;
  const isBound = line.perplexity_is_bound && (key === "perplexity" || key === "bits_per_byte");
  const error = line[`${key}_standard_error`];
  return `${isBound ? "≤ " : ""}${figure(line[key])}${error > 0 ? ` ± ${figure(Number(error.toPrecision(2)))}` : ""}`;
}

// A run's best line for a score. A likelihood is the latest of its weights, since the lowest would be a lucky seed's.
function bestCell(lines, key) {
  const weightsOf = (line) => `${line.weights === "raw"} ${line.step}`;
  const rivals = key in LIKELIHOODS ? [...new Map(lines.map((line) => [weightsOf(line), line])).values()] : lines;
  const [line] = rivals.sort((a, b) => (key in LIKELIHOODS ? a[key] - b[key] : b[key] - a[key]));
  const remarks = line && [rivals.length > 1 && `best of ${rivals.length}`, caveatsOf(line)].filter(Boolean).join("; ");
  return line && html("span", {}, withError(line, key), remarks && html("div", { class: "soft small remark" }, remarks));
}

// A table for each test set, with a row for each score and basis, and each run's best beside copying's.
function bestScores(runs) {
  const recorded = savedLines(runs).filter(({ line }) => line.data_hash);
  return distinct(recorded.map(({ line }) => line.data_hash)).map((hash) => {
    const members = recorded.filter(({ line }) => line.data_hash === hash), scored = distinct(members.map(({ run }) => run));
    const rows = Object.entries({ ...LIKELIHOODS, ...QUALITIES }).flatMap(([key, name]) => {
      const usable = members.filter(({ line }) => Number.isFinite(line[key]));
      return distinct(usable.map((one) => basisOf(one, key))).map((basis) => {
        const alike = usable.filter((one) => basisOf(one, key) === basis);
        const own = (run) => alike.filter((one) => one.run === run && !isCopy(one.line)).map(({ line }) => line);
        const copied = alike.map(({ line }) => (isCopy(line) ? line[key] : line[`copy_${key}`])).find(Number.isFinite);
        return [html("span", {}, name, html("div", { class: "soft small remark" }, variantOf(alike[0].line, key))),
          ...scored.map((run) => bestCell(own(run), key)), copied];
      });
    });
    const width = scored.length + (rows.some((row) => row.at(-1) !== undefined) ? 2 : 1);
    return rows.length > 0 && card(`The best saved scores: ${dataOf(members[0].line)}`,
      table(["score", ...scored.map(nameOf), "copying"].slice(0, width), rows.map((row) => row.slice(0, width))));
  });
}

// Runs whose validation figure is of the same thing, and the words that tell such groups apart.
function validationGroups(runs, key) {
  const having = runs.filter((run) => key in run.curves), bases = distinct(having.map((run) => run.validation_basis));
  return bases.map((basis, i) =>
    ({ members: having.filter((run) => run.validation_basis === basis), suffix: bases.length > 1 ? `, set ${i + 1}` : "" }));
}

function comparison(runs) {
  const last = (run, key) => run.latest[key];
  const validation = (key, name) => validationGroups(runs, key).map(({ members, suffix }) =>
    [name + suffix, (run) => (members.includes(run) ? `${run.is_bound ? "≤ " : ""}${figure(last(run, key))}` : undefined)]);
  const columns = [
    ["run", nameOf],
    ["method", (run) => run.method],
    ["parameters", (run) => run.parameters],
    ["steps", (run) => (run.step < run.steps ? `${figure(run.step)} of ${figure(run.steps)}` : run.step)],
    ["training loss", (run) => last(run, "loss")],
    ...validation("valid_perplexity", "validation perplexity"),
    ...validation("valid_loss", "validation loss"),
    ["of the validation set", (run) => caveatsOf(run.latest) || undefined],
  ].filter(([, cell]) => runs.some((run) => cell(run) !== undefined));

  const recipes = runs.map((run) => new Map(run.recipe));
  const keys = distinct(recipes.flatMap((recipe) => [...recipe.keys()]));
  const valuesOf = (key) => distinct(recipes.filter((recipe) => recipe.has(key)).map((recipe) => recipe.get(key)));
  const differs = (key) => valuesOf(key).length > 1;
  const value = (text) => html("bdi", { class: "value" }, text ?? "–");
  return [
    card("", table(columns.map(([name]) => name), runs.map((run) => columns.map(([, cell]) => cell(run))))),
    bestScores(runs),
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
    const log = key === "learning_rate" || key === "tokens_per_second" ? { log: false, zero: true } : {};
    const groups = key.startsWith("valid_") ? validationGroups(runs, key) : [{ members: runs, suffix: "" }];
    return groups.map(({ members, suffix }) => card(name[0].toUpperCase() + name.slice(1) + suffix,
      chart(members.map((run) => ({ label: run.name, colour: run.colour, points: run.curves[key] ?? [] })),
        { name: "step", log: false, zero: true, margin: 0.01 }, { name, ...log }, height)));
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
  const lines = savedLines(runs);
  const present = (names) => Object.keys(names).filter((key) => lines.some(({ line }) => Number.isFinite(line[key])));
  const absent = runs.filter((run) => !run.evaluations.some((line) => Number.isFinite(line.nfe)));
  const advice = absent.length > 0 && card("", absent.map((run) =>
    note(nameOf(run), " has no saved evaluation of its samples. This makes one: ", html("code", {}, run.evaluate))));
  if (lines.length === 0) return advice;

  const samplers = distinct(lines.map(({ line }) => line.sampler));
  const several = distinct(lines.map(({ run }) => run)).length > 1;
  // The sampler's settings that were swept, or that differ between a run's lines.
  const settingsIn = (line) => new Map([
    ...String(line.sample_settings ?? "").split(" ").filter(Boolean).map((word) => word.split("=")),
    ...Object.entries(line).filter(([key]) => key.startsWith("sample.")).map(([key, value]) => [key.slice(7), String(value)]),
  ]);
  const settings = ({ run, line }) => {
    const siblings = run.evaluations.filter((other) => other.sampler === line.sampler).map(settingsIn);
    const varies = (key) => `sample.${key}` in line || distinct(siblings.map((one) => one.get(key)).filter(Boolean)).length > 1;
    return [...settingsIn(line)].filter(([key]) => key !== "sampler" && varies(key)).map((pair) => pair.join(" ")).join(", ");
  };

  // A chart holds one basis. Lines that record none are kept apart by run, and by what their protocols say.
  const chartOf = ({ run, line }, key) => line[`${key}_basis`] ??
    JSON.stringify([run.name, line.scored_bytes, line.loss, String(line.nfe_protocol).match(/\d+/), key === "bleu" && String(line.bleu_protocol).slice(0, 30)]);
  const chartsOf = (key) => {
    const usable = lines.filter(({ line }) => Number.isFinite(line[key]) && !isCopy(line));
    return distinct(usable.map((one) => chartOf(one, key)))
      .map((name) => ({ key, members: usable.filter((one) => chartOf(one, key) === name) }));
  };
  const charted = Object.keys(QUALITIES).filter((key) => chartsOf(key).length > 0);
  // A line joins the settings of one sampler, on the same weights, seed and batch.
  const seriesOf = (cost, { key, members: all }) => runs.flatMap((run) => {
    const usable = all.filter((one) => one.run === run && Number.isFinite(one.line[cost]));
    const group = ({ line }) => JSON.stringify([line.sampler, line.step, line.weights_hash, line.seed, line.batch]);
    return distinct(usable.map(group)).map((name) => {
      const members = usable.filter((one) => group(one) === name), { sampler } = members[0].line;
      const points = members.map((one) => Object.assign([one.line[cost], one.line[key]],
        { label: [settings(one), `step ${figure(one.line.step)}`, caveatsOf(one.line)].filter(Boolean).join(", ") }));
      const mark = samplers.indexOf(sampler);
      return {
        label: several ? `${run.name}: ${figure(sampler)}` : figure(sampler), mark, dots: true,
        colour: several ? run.colour : colour(mark), points: points.sort((a, b) => a[0] - b[0]),
      };
    });
  });
  const plots = (chosen) => {
    const { key, members: [{ line }] } = chosen, name = QUALITIES[key];
    const costs = present(COSTS).filter((cost) => seriesOf(cost, chosen).length > 0);
    const labelled = new Map(costs.flatMap((cost) => seriesOf(cost, chosen)).map((one) => [one.label, one]));
    const copied = Number.isFinite(line[`copy_${key}`]) && ` Copying the sources scores ${figure(line[`copy_${key}`])}.`;
    return [
      note("Data: ", html("bdi", {}, dataOf(line)), variantOf(line, key) && `; ${variantOf(line, key)}`, ".", copied),
      legend([...labelled.values()].map(markKey)),
      grid(costs.map((cost) => card(`${name} against ${COST_TITLES[cost]}`,
        chart(seriesOf(cost, chosen), { name: COSTS[cost], zero: true }, { name, log: false, margin: 0.08 }))), "three"),
    ];
  };

  // A table for each test set and protocol, with a column for each basis of a likelihood.
  const tableOf = ({ line }) => (line.data_hash ? JSON.stringify([line.data_hash, line.sources ?? line.samples, line.bleu_basis, line.rouge1_basis]) : "");
  const tables = distinct(lines.map(tableOf)).map((name) => {
    const members = lines.filter((one) => tableOf(one) === name), first = members[0].line;
    const scores = Object.entries({ perplexity: "perplexity", bits_per_byte: "bits a byte", ...QUALITIES });
    const columns = [
      ["run", ({ run }) => nameOf(run)], ["sampler", ({ line }) => line.sampler], ["settings", (one) => settings(one) || undefined],
      ...["weights", "step", "seed", "batch"]
        .filter((key) => key === "step" || distinct(members.map(({ line }) => line[key])).length > 1).map((key) => [key, ({ line }) => line[key]]),
      ...scores.flatMap(([key, heading]) => {
        const bases = distinct(members.filter(({ line }) => key in line).map((one) => basisOf(one, key)));
        return bases.map((basis, i) => [bases.length > 1 ? `${heading} ${i + 1}` : heading,
          (one) => (basisOf(one, key) === basis ? withError(one.line, key) : undefined)]);
      }),
      ...Object.entries(COSTS).map(([key, heading]) => [heading, ({ line }) => line[key]]),
      ["BLEU's protocol", ({ line }) => (name ? undefined : line.bleu_protocol)],
      ["note", ({ line }) => caveatsOf(line) || undefined],
    ].filter(([, cell]) => members.some((one) => cell(one) !== undefined));
    const title = name ? [dataOf(first), variantOf(first, "bleu") && `BLEU ${variantOf(first, "bleu")}`].filter(Boolean).join(": ")
      : "Saved with no record of their data, so not compared";
    return card(title, table(columns.map(([heading]) => heading), members.map((one) => columns.map(([, cell]) => cell(one)))));
  });
  return [
    charted.length > 0 && chooser(charted, (key) => QUALITIES[key], (key) => chartsOf(key).map(plots)),
    tables,
    advice,
  ];
}
