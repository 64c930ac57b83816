// A sample, call by call: as a text that plays, and as a table with a row for each call.

function guessed(tag, [text, noise, confidence], shown = text) {
  const title = `noise ${noise}%, confidence ${confidence}%`;
  return html(tag, { class: "guess", style: `--u:${noise}%;--p:${confidence}%`, title }, shown);
}

// The committed tokens of a frame. Those from `fresh` on are its own work.
function committed(tag, replay, { tokens, fresh, accepted, rejected }, spell = (text) => text) {
  return replay.pieces.slice(0, tokens).map((piece, i) => {
    const kind = i < fresh ? "older" : i < fresh + accepted ? "accepted" : "fresh";
    const replaced = rejected && i === fresh + accepted && html("span", { class: "rejected" }, spell(rejected));
    return html(tag, {}, replaced, html("span", { class: kind }, spell(piece)));
  });
}

function player(replay) {
  const { frames } = replay, last = frames.at(-1);
  const words = (frame) => [
    html("span", { class: "soft" }, replay.lead),
    committed("span", replay, frame),
    frame.guesses.map((guess) => guessed("span", guess)),
  ];
  const inCell = (text) => text.replaceAll("\n", "↵").trim() || "␣";
  const rows = frames.map((frame, i) =>
    html("tr", { onclick: () => seek(i) },
      html("th", {}, frame.calls),
      committed("td", replay, frame, inCell),
      frame.guesses.map((guess) => guessed("td", guess, inCell(guess[0])))));
  const film = html("div", { class: "scroll film" }, html("table", {}, rows));

  const text = html("div", { class: "text" }), status = html("output");
  const slider = html("input", {
    type: "range", min: 0, max: frames.length - 1, "aria-label": "call", oninput: () => seek(Number(slider.value)),
  });
  let at = 0, timer = 0;
  const show = (i, follow = true) => {
    rows[at].classList.remove("current");
    at = Math.max(0, Math.min(i, frames.length - 1));
    rows[at].classList.add("current");
    slider.value = at;
    text.replaceChildren(...words(frames[at]).flat());
    status.textContent = `call ${figure(frames[at].calls)} of ${figure(last.calls)}, ${counted(frames[at].tokens, "token")}`;
    const edge = rows[at].cells[frames[at].fresh];
    if (follow) film.scrollTo(edge.offsetLeft - film.clientWidth / 2, rows[Math.max(0, at - 10)].offsetTop - 1);
  };
  const pause = () => {
    clearInterval(timer);
    timer = 0;
    play.textContent = "Play";
  };
  const seek = (i) => {
    pause();
    show(i);
  };
  const start = () => {
    if (at === frames.length - 1) show(0);
    play.textContent = "Pause";
    const hold = Math.max(80, Math.min(600, 10000 / frames.length));
    timer = setInterval(() => (at < frames.length - 1 && text.isConnected ? show(at + 1) : pause()), hold);
  };
  const play = html("button", { style: "width:5em", onclick: () => (timer ? pause() : start()) }, "Play");
  const step = (label, name, by) => html("button", { "aria-label": name, onclick: () => seek(at + by) }, label);
  show(Math.floor(0.55 * frames.length), false);
  queueMicrotask(() => show(at));

  // Unseen copies of the longest frames hold the box open, so that the controls keep still.
  const longest = frames.reduce((a, b) => (b.tokens + b.guesses.length > a.tokens + a.guesses.length ? b : a));
  const props = [longest, last].map((frame) => html("div", { class: "text", style: "visibility:hidden" }, words(frame)));
  return [
    card("",
      html("div", { class: "stage" }, props, text),
      html("div", { class: "controls" }, play, step("‹", "previous call", -1), step("›", "next call", 1), slider, status)),
    card("",
      film,
      legend(
        html("span", { class: "fresh", style: "color:var(--ink)" }, "committed by this call"),
        frames.some((frame) => frame.guesses.length > 0) &&
          [noiseKey("guesses: clean", "noise"), html("span", {}, "faint: unsure"), html("span", {}, "∎ the end"),
            frames[0].guesses.some(([text]) => text === "░") && html("span", {}, "░ masked")],
        frames.some((frame) => frame.accepted >= 0) &&
          [html("span", { class: "accepted" }, "accepted"), html("span", { class: "rejected" }, "rejected")],
        frames.length < last.calls && html("span", {}, `${figure(frames.length)} of the calls are shown`),
        !replay.ended && html("span", {}, "cut at the limit of length"))),
  ];
}

function replays(run) {
  if (!run.replays) return card("", note(run.no_replay));
  return chooser(run.replays, (replay) => `${replay.sampler}: ${counted(replay.frames.at(-1).calls, "call")}`, player);
}
