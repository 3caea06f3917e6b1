// Lists the problems that report/problems.py packed. Text only ever enters the page as text nodes.
"use strict";

const PAGE_SIZE = 10;
const MODELS = ["base", "tuned"].filter((model) => document.getElementById(`${model}-outcome`));
const RUN_TITLES = { ok: "output", error: "error", timeout: "timed out" };
const ALONE = {
  "never right": (p) => !p.trainedOn && p.correct.base === 0,
  right: (p) => !p.trainedOn && p.correct.base > 0,
};
const PAIRED = {
  gained: (p) => !p.trainedOn && p.correct.tuned > p.correct.base,
  lost: (p) => !p.trainedOn && p.correct.tuned < p.correct.base,
  "never right": (p) => !p.trainedOn && p.correct.tuned + p.correct.base === 0,
  "right as before": (p) => !p.trainedOn && p.correct.tuned === p.correct.base && p.correct.base > 0,
};
const CHANGES = { ...(MODELS.length > 1 ? PAIRED : ALONE), "trained on": (p) => p.trainedOn, all: () => true };
const byId = (id) => document.getElementById(id);
const number = (value) => value.toLocaleString("en");
const state = { index: [], change: "all", page: 0, found: null, drawing: 0 };

async function unpack(id) {
  const text = atob(byId(id).textContent);
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function formula([tag, attributes, content]) {
  const made = document.createElementNS("http://www.w3.org/1998/Math/MathML", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...(typeof content === "string" ? [content] : content.map(formula)));
  return made;
}

const source = (piece) => (typeof piece === "string" ? piece : piece.outcome ? piece.code + piece.output : piece[0]);
const isBlock = (piece) => Array.isArray(piece) && piece[1][1].display === "block";

function codeRun({ outcome, code, output }) {
  const shown = [element("b", "", RUN_TITLES[outcome]), element("pre", "", output)];
  return element("div", `run ${outcome}`, ...(code ? [element("pre", "", code)] : []), ...shown);
}

function written(pieces) {
  const made = document.createDocumentFragment();
  pieces.forEach((piece, at) => {
    if (piece.outcome) return made.append(codeRun(piece));
    if (!byId("typeset").checked) return made.append(source(piece));
    if (typeof piece !== "string") return made.append(formula(piece[1]));
    // A displayed formula is a line of its own already.
    const start = isBlock(pieces[at - 1]) ? piece.replace(/^ *\n{1,2}/, "") : piece;
    return made.append(isBlock(pieces[at + 1]) ? start.replace(/\n\n *$/, "\n") : start);
  });
  return made;
}

function replyPanel(problem, model, replies, shown = 0) {
  const reply = replies[shown];
  const words = (each) => each.outcome.replace("_", " ");
  const tone = { correct: "good", wrong: "bad" }[reply.outcome] ?? "warn";
  const facts = element("p", "facts", ...(MODELS.length > 1 ? [element("b", "", model), " · "] : []));
  const panel = element("section", model, facts, element("div", "text", written(reply.text)));
  if (problem.samples > 1) {
    const options = replies.map((each) => new Option(`sample ${each.sample + 1}: ${words(each)}`));
    const menu = element("select", "", ...options);
    menu.selectedIndex = shown;
    menu.ariaLabel = `The ${model} model's sample`;
    menu.onchange = () => {
      const other = replyPanel(problem, model, replies, menu.selectedIndex);
      panel.replaceWith(other);
      other.querySelector("select").focus();
    };
    facts.append(`${problem.correct[model]} of ${problem.samples} right · `, menu, " ");
  }
  facts.append(element("b", tone, words(reply)), ` · ${number(reply.tokens)} tokens`);
  if (reply.answer) facts.append(" · read as ", written(reply.answer));
  return panel;
}

function card(problem, details) {
  const change = Object.keys(CHANGES).find((name) => CHANGES[name](problem));
  const label = element("b", { gained: "good", right: "good", lost: "bad" }[change], change);
  const gold = details.gold[0] ? [" · gold answer ", element("b", "", written(details.gold))] : [];
  const facts = element("p", "facts", label, ` · ${problem.set}, ${problem.place}`, ...gold);
  const panels = MODELS.map((model) => {
    const [replies, wanted] = [details.replies[model], byId(`${model}-outcome`).value];
    const first = replies.findIndex((r) => (wanted ? r.outcome === wanted : holdsQuery(r.text)));
    return replyPanel(problem, model, replies, Math.max(0, first));
  });
  const question = element("div", "text", written(details.question));
  return element("article", "", element("header", "", facts, question), element("div", "replies", ...panels));
}

function holdsQuery(pieces, query = byId("search").value) {
  return pieces.map(source).join("").toLowerCase().includes(query.toLowerCase());
}

// Goes through the chunks one at a time, and gives up once the query has changed.
async function search() {
  const query = byId("search").value;
  const found = new Set();
  byId("list").ariaBusy = "true";
  for (let chunk = 0; query && byId(`chunk-${chunk}`); chunk++) {
    const problems = await unpack(`chunk-${chunk}`);
    if (query !== byId("search").value) return;
    byId("count").textContent = `Searching: ${number(found.size)} so far`;
    problems.forEach(({ question, gold, replies }, at) => {
      const texts = [question, gold, ...Object.values(replies).flat().map((reply) => reply.text)];
      if (texts.some((text) => holdsQuery(text, query))) found.add(`${chunk},${at}`);
    });
  }
  await draw({ found: query ? found : null, page: 0 });
}

function passesFilters(problem) {
  const set = byId("set").value;
  const hasOutcome = (model) => ["", ...problem.outcomes[model]].includes(byId(`${model}-outcome`).value);
  const isFound = state.found?.has(String(problem.at)) ?? true;
  return (!set || set === problem.set) && MODELS.every(hasOutcome) && isFound;
}

async function draw(changes) {
  Object.assign(state, changes);
  const drawing = ++state.drawing;
  byId("list").ariaBusy = "true";
  const passing = state.index.filter(passesFilters);
  for (const button of byId("changes").children) {
    button.textContent = `${button.name} ${number(passing.filter(CHANGES[button.name]).length)}`;
    button.ariaPressed = String(button.name === state.change);
  }
  const listed = passing.filter(CHANGES[state.change]);
  const start = state.page * PAGE_SIZE;
  const shown = listed.slice(start, start + PAGE_SIZE);
  byId("previous").disabled = start === 0;
  byId("next").disabled = start + PAGE_SIZE >= listed.length;
  const chunks = new Map();
  for (const { at: [chunk] } of shown) {
    if (!chunks.has(chunk)) chunks.set(chunk, await unpack(`chunk-${chunk}`));
  }
  if (drawing !== state.drawing) return;
  byId("list").replaceChildren(...shown.map((p) => card(p, chunks.get(p.at[0])[p.at[1]])));
  byId("count").textContent = shown.length
    ? `${number(start + 1)} to ${number(start + shown.length)} of ${number(listed.length)}`
    : "No problem matches.";
  byId("list").ariaBusy = "false";
}

async function begin() {
  const index = await unpack("index");
  for (const name of Object.keys(CHANGES)) {
    if (name === "trained on" && !index.some(CHANGES[name])) continue;
    const onclick = () => draw({ change: name, page: 0 });
    byId("changes").append(Object.assign(element("button"), { name, onclick }));
  }
  for (const name of new Set(index.map((problem) => problem.set))) byId("set").append(new Option(name, name));
  for (const id of ["set", ...MODELS.map((model) => `${model}-outcome`)]) byId(id).onchange = () => draw({ page: 0 });
  for (const [id, turn] of [["previous", -1], ["next", 1]]) {
    byId(id).onclick = () => draw({ page: state.page + turn }).then(() => byId("changes").scrollIntoView());
  }
  byId("typeset").onchange = () => draw({});
  byId("search").oninput = search;
  await draw({ index, change: Object.keys(CHANGES).find((name) => index.some(CHANGES[name])) });
}

begin().catch((error) => {
  byId("count").textContent = `This browser cannot show the problems: ${error}`;
});
