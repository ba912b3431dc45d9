"use strict";
const byId = (id) => document.getElementById(id);
const { runs, charts, flags } = JSON.parse(byId("data").textContent);
const COLOURS = ["#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const GROUPS_LISTED = 200;
// Control characters, those that reorder text, and halves of surrogate pairs.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]/gu;

const colour = (index) => COLOURS[index % COLOURS.length];
const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? null));
const whole = (value) => Math.round(value).toLocaleString("en");
const duration = (s) => (s < 120 ? `${s.toFixed(1)} s` : s < 7200 ? `${(s / 60).toFixed(1)} min` : `${(s / 3600).toFixed(1)} h`);
const printable = (text) => text.replace(UNPRINTABLE, (character) => {
  const code = character.charCodeAt(0).toString(16).padStart(2, "0");
  return (code.length > 2 ? "\\u" : "\\x") + code;
});
// Plotly reads its labels as HTML.
const label = (text) => printable(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

// Returns a formatter with enough significant digits to resolve the range of `values`, whatever their offset.
// With `isDistinct`, it also formats no two different values alike.
function createFormatter(values, isDistinct = false) {
  const roundTo = (value, digitCount) => +value.toPrecision(Math.min(12, digitCount)); // beyond 12 is rounding error
  const numbers = [...new Set(values.filter(Number.isFinite).map((value) => roundTo(value, 12)))];
  const getExponent = (value) => Math.floor(Math.log10(Math.abs(value) || 1));
  let decimalCount = Math.max(2, 1 - getExponent(numbers.length ? Math.max(...numbers) - Math.min(...numbers) : 0));
  const round = (value) => roundTo(value, Math.max(3, getExponent(value) + 1 + decimalCount));
  while (isDistinct && new Set(numbers.map(round)).size < numbers.length) decimalCount++;
  return (value) => (typeof value !== "number" ? asText(value)
    : Math.abs(value) >= 1000 ? round(value).toLocaleString("en", { maximumSignificantDigits: 12 }) : `${round(value)}`);
}

// The index that a navigation key selects in a sequence of `length` items, or undefined for any other key.
function getKeyTarget(event, index, length) {
  const offset = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -length, End: length }[event.key];
  if (offset === undefined || event.altKey || event.ctrlKey || event.metaKey) return undefined;
  event.preventDefault();
  return Math.max(0, Math.min(length - 1, index + offset));
}

// Text enters the page only here, and as text nodes.
function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const child of children.flat(2)) if (child) node.append(typeof child === "string" ? printable(child) : child);
  return node;
}

function runName(index) {
  const dot = make("span.dot");
  dot.style.background = colour(index);
  return make("h3", dot, runs[index].name);
}

function signsCard(run, index) {
  const withFlags = (text) => text.split(/(--\w+(?: true| token_truncate)?)/).map((part, at) => (at % 2 ? make("code", part) : part));
  const seen = Object.entries(run.signs).filter(([, sign]) => sign).sort((a, b) => a[1].may_be_solved - b[1].may_be_solved);
  const absent = Object.keys(run.signs).filter((title) => !run.signs[title]).map((title) => title[0].toLowerCase() + title.slice(1)).join("; ");
  return make("div.card", runName(index), make("p.muted", [...run.about, `step ${whole(run.last_step)}`].join(" · ")),
    seen.map(([title, sign]) => make(`div.sign.${sign.may_be_solved ? "solved" : "trouble"}`,
      make("h3", title, sign.may_be_solved && ", perhaps because the task is solved"), make("p", sign.seen), make("p", withFlags(sign.advice)))),
    !seen.length && absent && make("div.sign.healthy", make("h3", "No known sign of trouble")),
    absent && make("p.muted", `Checked and not seen: ${absent}.`),
    !seen.length && !absent && make("p.muted", "Too little has been logged to check."));
}

function showFlags() {
  byId("differences").hidden = runs.length < 2;
  const rows = Object.entries(flags).map(([name, values]) =>
    make("tr", make("td", make("code", `--${name}`)), values.map((value) => make("td", value ?? "–"))));
  const head = make("tr", make("th", "Flag"), runs.map((_, index) => make("th", runName(index))));
  byId("flags").append(...(rows.length ? [head, ...rows] : [make("tr", make("td", "None: these runs have the same flags."))]));
}

// Shows one step's values under a chart: on hover, on a tap, and by keyboard, for which the chart is a slider over steps.
function addReadout(node, title, series) {
  const steps = [...new Set(series.flatMap((curve) => curve.x))].sort((a, b) => a - b), readout = node.nextSibling;
  let index = steps.length - 1;
  const selectIndex = (target) => {
    const step = steps[(index = target)];
    const values = series.filter((curve) => curve.x.includes(step)).map((curve) => `${curve.name} ${curve.text[curve.x.indexOf(step)]}`);
    readout.textContent = printable(`step ${step}: ${values.join(", ")}`);
    Object.assign(node, { ariaValueNow: step, ariaValueText: readout.textContent });
  };
  Object.assign(node, { tabIndex: 0, role: "slider", ariaLabel: printable(title), ariaValueMin: steps[0], ariaValueMax: steps.at(-1) });
  selectIndex(index);
  node.on("plotly_hover", ({ points }) => selectIndex(steps.indexOf(points[0].x)));
  node.onblur = () => Plotly.Fx.unhover(node);
  node.onkeydown = (event) => {
    const target = getKeyTarget(event, index, steps.length);
    if (target === undefined) return;
    Plotly.Fx.hover(node, { xval: steps[target] });
    selectIndex(target);
  };
  // Plotly would cancel the scroll and zoom instead. A tap still reaches it, as emulated mouse events.
  node.addEventListener("touchstart", (event) => event.stopPropagation(), { capture: true, passive: true });
}

async function drawChart(node, { title, curves }) {
  const values = curves.flatMap((curve) => curve.y).filter((y) => y !== null), format = createFormatter(values);
  const base = (curve) => curve.metric.replace(/^eval_/, "").replace("entropy/sampled", "entropy/mean");
  const kinds = [...new Set(curves.map(base))];
  const series = curves.map((curve) => {
    const isEvaluation = curve.metric.startsWith("eval_");
    const name = [runs.length > 1 && runs[curve.run].name, kinds.length > 1 && base(curve).split("/").at(-1), isEvaluation && "validation"];
    return { ...curve, isEvaluation, name: name.filter(Boolean).join(" ") || "training", text: curve.y.map((y) => (y === null ? "not finite" : format(y))) };
  });
  const traces = series.map((curve) => {
    const { isEvaluation } = curve, kind = kinds.indexOf(base(curve));
    const hasLonePoint = curve.y.some((y, at) => y !== null && curve.y[at - 1] == null && curve.y[at + 1] == null);
    return {
      x: curve.x, y: curve.y, text: curve.text, hovertemplate: "%{text}", name: label(curve.name), legendgroup: `${curve.run} ${kind}`,
      showlegend: curve === series.find((own) => own.run === curve.run && base(own) === base(curve)),
      mode: isEvaluation || hasLonePoint ? "lines+markers" : "lines",
      marker: isEvaluation ? { symbol: "diamond", size: 9, line: { color: "white", width: 1 } } : { size: 5 },
      line: { color: colour(runs.length > 1 ? curve.run : kind), width: isEvaluation ? 1 : 1.8, dash: DASHES[runs.length > 1 ? kind % 4 : 0] },
    };
  });
  const axis = { gridcolor: "#edf0f4", zerolinecolor: "#dfe3ea", automargin: true, exponentformat: "e" };
  const entries = runs.length > 1 || kinds.length > 1 ? traces.filter((trace) => trace.showlegend).length : 0;
  node.style.height = `${230 + 19 * Math.max(0, entries - 3)}px`; // or a long legend would squeeze the curves
  const isShort = curves.every((curve) => curve.x.at(-1) < 8);
  // Plotly pads a constant curve by 1 on each side, which would put a fraction on an axis from 0 to 2.
  const autorangeoptions = values.every((y) => Math.abs(y) <= 1) ? { clipmin: values.some((y) => y < 0) ? -1.04 : -0.04, clipmax: 1.04 } : {};
  await Plotly.newPlot(node, traces, {
    margin: { l: 36, r: 8, t: 8, b: 30 }, font: { family: "system-ui, sans-serif", size: 11, color: "#5d6878" },
    xaxis: { ...axis, exponentformat: "none", dtick: isShort ? 1 : undefined, title: { text: "step", standoff: 4 } },
    yaxis: { ...axis, autorangeoptions }, hovermode: "x unified", hoverlabel: { namelength: -1 },
    showlegend: entries > 0, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", tracegroupgap: 0 },
  }, { responsive: true, displayModeBar: false });
  addReadout(node, title, series);
}

async function showCharts() {
  const width = Math.max(1, ...charts.flatMap((chart) => chart.curves.map((curve) => curve.width)));
  const hasValidation = charts.some((chart) => chart.curves.some((curve) => curve.metric.startsWith("eval_")));
  byId("curves-note").append(hasValidation ? "Diamonds are validation. " : "",
    !charts.length ? "Nothing has been logged yet." : "Hover, tap or use the arrow keys to read a value. With a mouse, drag to zoom and double-click to reset.",
    width > 1 ? ` A point is the mean of up to ${whole(width)} log lines, or for the gradient norm their largest.` : "");
  const plots = charts.map(() => make("div.plot"));
  byId("charts").append(...charts.map((chart, at) => make("div.card", make("h3", chart.title), make("p.muted", chart.meaning), plots[at], make("p.muted.readout"))));
  for (const [at, chart] of charts.entries()) {
    await new Promise((resume) => setTimeout(resume)); // the page answers between charts
    await drawChart(plots[at], chart);
  }
}

function costCard({ seconds, tokens }, index) {
  const bars = (rows, full, describe) => make("div.bars", rows.map(([name, value]) => {
    const bar = make("i");
    Object.assign(bar.style, { width: `${(100 * value) / full}%`, background: colour(index) });
    return [make("span", name), bar, make("span", describe(value))];
  }));
  const phases = Object.entries(seconds).sort((a, b) => b[1] - a[1]), total = phases.reduce((sum, [, own]) => sum + own, 0);
  const { computed, unshared } = tokens, saved = unshared - computed;
  return make("div.card", runName(index),
    make("p", total ? `The timed phases took ${duration(total)}.` : "No times were logged."),
    total && bars(phases, total, (own) => `${duration(own)} · ${whole((100 * own) / total)}%`),
    computed && saved > 0 && [
      make("p", `Sharing prefixes saved ${whole(saved)} tokens, ${whole((100 * saved) / unshared)}% of the update's.`),
      bars([["a row per sample", unshared], ["computed", computed]], Math.max(computed, unshared), whole)]);
}

// The browser of completions.
const OWN_PLACE = ["completion", "messages", "total_reward"];
// A run of chat-template tokens and role names. <think> counts only at the end, where the template opens the reply.
const TEMPLATE_TOKEN = /<[|｜][^<>\n]{1,40}>|<\w+(?:\||_of_turn)>|<\/?(?:s|bos|eos|sop|BOS_TOKEN)>|\[\/?(?:INST|SYSTEM_PROMPT|gMASK)\]|<<\/?SYS>>|<\/?think>(?=\s*(?:<\/think>\s*)?$)/;
const TEMPLATE_MARKUP = new RegExp(`((?:(?:${TEMPLATE_TOKEN.source})(?:(?:system|developer|user|assistant|model|tool|ipython)(?=[\\n<]|$))?\\s*)+)`);
let chosen, query = null, sharedSystemTexts = [];
const logged = () => runs[byId("run").value].completions;
const marked = (text) => (query ? printable(text).split(query).map((part, at) => (at % 2 ? make("mark", part) : part)) : text);
const getStrings = (value) => (typeof value === "string" ? [value]
  : Object.entries(value ?? {}).flatMap(([key, own]) => (["role", "type", "id", "tool_call_id"].includes(key) ? [] : getStrings(own))));

// Splits a rendered prompt into segments, each either template markup or a message's content.
function splitPrompt(prompt) {
  return prompt.split(TEMPLATE_MARKUP).map((text, index, parts) => (
    { text, isContent: index % 2 === 0, isSystem: index % 2 === 0 && /(?<!\/)(system|developer|<SYS)/i.test(parts[index - 1] ?? "") }));
}

// A system message that every prompt shares, such as the template's default, would match every group.
const isSearchable = ({ text, isContent, isSystem }) => isContent && !(isSystem && sharedSystemTexts.includes(text));

function matchesQuery(group) {
  // The dialogue, where there is one, holds the prompt's messages too.
  group.searchText ??= printable(getStrings([
    group.completions[0].messages ? [] : splitPrompt(group.prompt).filter(isSearchable).map(({ text }) => text),
    group.completions.map((own) => own.messages ?? own.completion),
  ]).join("\n"));
  return query.test(group.searchText);
}

function question({ prompt, completions: [{ messages }] }) {
  // What the user asked, without the chat template around it.
  const text = asText(messages?.find?.((message) => message.role === "user")?.content
    ?? splitPrompt(prompt).findLast((segment) => segment.isContent && segment.text.trim())?.text.trim() ?? prompt);
  return text.length > 150 ? `${text.slice(0, 50)} … ${text.slice(-95)}` : text;
}

// Scrolls the page by the least distance that shows `node` below the sticky controls.
function revealNode(node) {
  node.style.scrollMargin = `${document.querySelector(".controls").offsetHeight + 8}px 0 24px`;
  node.scrollIntoView({ block: "nearest" });
}

function revealFirstMatch() {
  const match = byId("group").querySelector("mark");
  if (match) revealNode(match);
}

function turn({ role, content, ...rest }) {
  return make(role === "assistant" ? "div.turn.assistant" : "div.turn", make("span.muted", asText(role)),
    make("pre", marked(asText(content ?? ""))), Object.keys(rest).length && make("pre", marked(asText(rest))));
}

function showGroup(group) {
  chosen = group;
  const all = group.completions, { messages, solution } = all[0];
  const isShared = (pick) => all.every((own) => asText(pick(own)) === asText(pick(all[0])));
  const opening = Math.max(0, messages?.findIndex((own, at) => own.role === "assistant" || !isShared((one) => one.messages?.[at])) ?? 0);
  const hasSolution = solution !== undefined && isShared((own) => own.solution);
  const formatField = (record, name) => createFormatter(all.map((own) => own[name]), true)(record[name]);
  const cards = all.map((own, rank) => make(`div.card.completion${own.advantages > 0 ? ".better" : own.advantages < 0 ? ".worse" : ""}`,
    make("h3", `#${rank + 1}`, "total_reward" in own && ` · reward ${formatField(own, "total_reward")}`),
    make("div.facts", Object.keys(own).filter((name) => !OWN_PLACE.includes(name) && !(hasSolution && name === "solution"))
      .map((name) => make("span", `${name} `, make("b", formatField(own, name))))),
    make("div.scroll", own.messages ? own.messages.slice(opening).map(turn) : own.completion ? make("pre", marked(asText(own.completion))) : make("p.muted", "(empty)"))));
  const prompt = make("div.scroll", opening ? messages.slice(0, opening).map(turn)
    : make("pre", splitPrompt(group.prompt).map((segment) => (isSearchable(segment) ? marked(segment.text) : make("span.template", segment.text)))));
  const order = all.some((own) => own.advantages) ? ", best to worst. Training moves towards the green ones and away from the red."
    : all.every((own) => own.advantages === 0) ? ", none better than another." : "total_reward" in all[0] ? ", best to worst." : ".";
  byId("group").replaceChildren(
    make("div.card", make("h3", `Prompt at step ${group.step}`), prompt, hasSolution && make("div.facts", make("span", "solution ", make("b", asText(solution))))),
    make("p.muted", `${all.length} completion${all.length > 1 ? "s" : ""}${order}`), make("div.grid", cards));
  prompt.scrollTop = prompt.scrollHeight;
  for (const pane of byId("group").querySelectorAll(".scroll")) {
    const match = pane.querySelector("mark");
    if (match) pane.scrollTop += match.getBoundingClientRect().top - pane.getBoundingClientRect().top - pane.clientHeight / 2;
  }
}

function listGroups() {
  const step = byId("step").value, words = byId("search").value, followed = byId("follow").checked && chosen;
  query = words ? new RegExp(`(${words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i") : null;
  const found = (logged()?.groups ?? []).filter((group) => (!step || group.step === +step)
    && (!followed || (group.prompt === followed.prompt && question(group) === question(followed))) && (!query || matchesQuery(group)));
  found.sort((a, b) => b.step - a.step);
  const rows = found.slice(0, GROUPS_LISTED).map((group, index) => {
    const rewards = group.completions.map((own) => own.total_reward).filter((reward) => reward !== undefined);
    const row = make("button", make("span.muted", `step ${group.step}`), make("span", question(group)),
      make("span.muted", rewards.length && `reward ${[...new Set([rewards.at(-1), rewards[0]].map(createFormatter(rewards, true)))].join(" to ")}`));
    row.onclick = () => {
      selectRow(index);
      revealFirstMatch();
    };
    row.onkeydown = (event) => {
      const target = getKeyTarget(event, index, rows.length);
      if (target === undefined) return;
      selectRow(target);
      rows[target].focus({ preventScroll: true });
      revealNode(rows[target]);
    };
    return row;
  });
  // Only the selected row is a tab stop.
  const selectRow = (target) => {
    rows.forEach((row, index) => Object.assign(row, { ariaCurrent: index === target, tabIndex: index === target ? 0 : -1 }));
    showGroup(found[target]);
  };
  const rest = !found.length ? "No group matches." : found.length > rows.length && `${whole(found.length - rows.length)} more groups: choose a step, or search.`;
  byId("groups").replaceChildren(...rows, rest ? make("p.muted", rest) : "");
  byId("group").replaceChildren();
  const current = rows[found.indexOf(chosen)] ?? rows[0];
  if (current) selectRow(rows.indexOf(current));
  byId("groups").scrollTop = current ? current.offsetTop - rows[0].offsetTop - 90 : 0;
  revealFirstMatch();
}

function chooseRun() {
  const { groups = [], total = 0, is_estimate, has_long_lines } = logged() ?? {};
  const shown = groups.reduce((sum, group) => sum + group.completions.length, 0), steps = [...new Set(groups.map((group) => group.step))];
  const isPart = is_estimate || shown < total;
  byId("coverage").className = isPart ? "partial" : "muted";
  byId("coverage").textContent = (has_long_lines ? "Some lines of completions.jsonl are too long to read; a lower --logging_steps shortens them. " : "") + (isPart
    ? `This page shows only a part: ${whole(shown)} ${total ? `of ${is_estimate ? `about ${whole(+total.toPrecision(2))}` : whole(total)} ` : ""}completions, in whole groups from ${whole(steps.length)} steps spread over the run. Search covers only these; completions.jsonl has them all.`
    : shown ? `All ${whole(shown)} completions are here.` : `This run logged no completions.${runs[byId("run").value].is_sampling ? " To log them, train with --log_completions true." : ""}`);
  sharedSystemTexts = splitPrompt(groups[0]?.prompt ?? "").filter(({ isSystem }) => isSystem).map(({ text }) => text)
    .filter((text) => groups.every((group) => group.prompt.includes(text)));
  byId("step").replaceChildren(new Option("All steps", ""), ...steps.map((step) => new Option(`Step ${step}`, step)));
  for (const node of [byId("step"), byId("search"), byId("follow").parentNode, byId("groups")]) node.hidden = !shown;
  // A group whose rewards differ says the most, so the newest such one opens first.
  if (!byId("follow").checked) chosen = groups.findLast((group) => group.completions[0].advantages);
  listGroups();
}

document.title = `${printable(runs.map((run) => run.name).join(", "))} · Run report`;
byId("signs").append(...runs.map(signsCard));
showFlags();
for (const [id, hasContent] of [["cost", (run) => Object.keys(run.seconds).length], ["browser", (run) => run.is_sampling || run.completions]]) {
  byId(id).hidden = document.querySelector(`nav [href="#${id}"]`).hidden = !runs.some(hasContent);
}
byId("costs").append(...runs.map(costCard));
byId("run").append(...runs.map((run, index) => new Option(printable(run.name), index)));
byId("run").value = Math.max(0, runs.findIndex((run) => run.completions));
byId("run").hidden = runs.length < 2;
byId("run").onchange = chooseRun;
byId("step").onchange = byId("search").oninput = listGroups;
byId("search").onkeydown = (event) => {
  if (event.key === "Enter") revealFirstMatch();
};
byId("follow").onchange = () => {
  byId("step").value = "";
  listGroups();
};
chooseRun();
showCharts().then(() => (document.body.dataset.ready = "true"));
