// The table of requests. Its rows are in the order that they will run, except while the operator attends to it.
// Then it *holds*: each row keeps its place, even once its request has ended, and new ones go at the bottom.
"use strict";

const MAX_HELD_ROWS = 200;
const TOUCH_HOLD_MS = 10000; // a finger does not hover, so a touch anywhere holds the table this long
const REACTION_MS = 700; // a row that came to its place this recently may not be the one that was aimed at
const REASONS = {
  resume: "the pause to end",
  worker: "a new worker",
  weights: "new weights",
  reader: "its client to read",
  slot: "a slot (--max-num-seqs)",
  blocks: "free blocks",
  step: "room in a step",
  swap: "its KV to be copied out",
  prefix: "a shared prefix",
  grammar: "its grammar to compile",
  adapter: "a slot for its adapter",
  turn: "those ahead of it",
};

let rows = []; // each is a request, with its `key`, `movedAt`, and an `ending` once it has one
let hasReplicas = false;
let isPointedAt = false;
let touchedAt = -Infinity;

function isHolding() {
  const selection = getSelection();
  const hasSelection = !selection.isCollapsed && selection.containsNode($("requests"), true);
  const hasKeyboard = $("requests").querySelector(":focus-visible") !== null;
  return isPointedAt || hasSelection || hasKeyboard || performance.now() - touchedAt < TOUCH_HOLD_MS;
}

// `asked` has the serials that the server was told of. A row that it was not told of may only be out of sight.
function showRequests({ status, states }, asked) {
  // A serial alone could be another request's, after the server has been restarted.
  const live = new Map(status.requests.map((request) => [`${request.serial} ${request.id}`, request]));
  const known = new Map(rows.map((row) => [row.key, row]));
  const keys = isHolding() ? [...new Set([...known.keys(), ...live.keys()])].slice(0, MAX_HELD_ROWS) : [...live.keys()];
  const firstMoved = rows.findIndex((row, place) => row.key !== keys[place]);
  rows = keys.map((key, place) => {
    const row = Object.assign(known.get(key) ?? { key, movedAt: -Infinity }, live.get(key));
    if (!live.has(key) && asked.includes(row.serial)) row.ending ??= "ended";
    if (firstMoved >= 0 && place >= firstMoved) row.movedAt = performance.now();
    return row;
  });
  hasReplicas = status.replicas.length > 1;
  showCounts(states, rows.filter((row) => live.has(row.key)).length);
  drawRows();
}

function showCounts(states, numShown) {
  const parts = Object.entries(states).map(([state, n]) => `${count(n)} ${state}`);
  if (Object.values(states).reduce((a, b) => a + b, 0) > numShown) parts.push(`${count(numShown)} shown`);
  draw($("counts"), parts.join(", ") || "none");
}

function drawRows() {
  draw($("holding"), isHolding() ? "held still for you" : "in the order that they will run");
  draw($("requests"), ...rows.map(requestRow));
}

function requestRow(row) {
  const state = row.ending ?? row.state, reason = !row.ending && row.waiting_for;
  const figures = {
    Age: time(row.age_s),
    In: count(row.num_prompt_tokens),
    Out: count(row.num_output_tokens),
    Blocks: count(row.ending ? 0 : row.num_blocks),
    Preempted: count(row.num_preemptions),
  };
  const place = hasReplicas && !row.ending ? [dim(` on replica ${row.replica}`)] : [];
  const button = { "aria-label": `Abort ${quote(row.id).textContent}`, "aria-disabled": Boolean(row.ending || row.isAborting) };
  return make("tr", { "data-key": row.key },
    make("td", {}, make("div", {}, quote(row.id)), dim(...termsOf(row))),
    make("td", {},
      make("div", { class: "line" }, make("span", { class: state }, state), ...place),
      make("div", { class: "line dim" }, reason ? `for ${REASONS[reason] ?? reason}` : ""),
    ),
    ...Object.entries(figures).map(([label, figure]) => make("td", { "data-label": label }, figure)),
    make("td", {}, make("button", button, "Abort")),
  );
}

// These never change, so they may wrap without moving the rows below.
function termsOf({ serial, priority, tenant, adapter }) {
  return [
    `#${serial}`,
    ...(priority ? [` · priority ${priority}`] : []),
    ...(tenant === "default" ? [] : [" · tenant ", quote(tenant)]),
    ...(adapter ? [" · adapter ", quote(adapter)] : []),
  ];
}

async function abort(row) {
  const name = () => [quote(row.id), ` (#${row.serial})`];
  const markAborting = (isAborting) => {
    row.isAborting = isAborting;
    drawRows();
  };
  markAborting(true);
  await act(["abort ", ...name()], "abort_requests", { request_ids: [row.id], serial: row.serial }, ({ aborted }) => {
    row.ending = aborted ? "aborted" : "ended";
    return aborted ? ["Aborted ", ...name(), "."] : [...name(), " had already ended."];
  });
  markAborting(false);
}

let isRefusing = false; // the later clicks of a double click share the fate of its first
$("requests").onclick = ({ target, detail }) => {
  if (!target.matches('button[aria-disabled="false"]')) return;
  const row = rows.find(({ key }) => key === target.closest("tr").dataset.key);
  isRefusing = (detail > 0 && performance.now() - row.movedAt < REACTION_MS) || (detail > 1 && isRefusing);
  if (isRefusing) say("The rows had just moved, so nothing was aborted. They now hold still.");
  else abort(row);
};
$("table").onpointerenter = $("table").onpointerleave = ({ type }) => {
  isPointedAt = type === "pointerenter";
  drawRows();
};
document.onpointerdown = ({ pointerType }) => {
  if (pointerType !== "mouse") touchedAt = performance.now();
};
