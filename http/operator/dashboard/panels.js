// The parts of the page that only show.
"use strict";

const SPELLINGS = { output_rate: count, prompt_rate: count, first_token_s: time, later_token_s: time, accepted_share: percent };
const dim = (...children) => make("span", { class: "dim" }, ...children);

function showPanels({ status, history, pool, tenants, adapters, speculation }) {
  for (const name in SPELLINGS) showChart(name, history, name === "accepted_share" && !speculation ? "off" : "–");
  showPool(pool, status.blocks);
  draw($("replicas"), ...status.replicas.map((replica) => replicaItem(replica, status.workers)));
  draw($("tenants"), ...loadItems(tenants));
  draw($("adapters"), ...loadItems(adapters));
  draw($("restarts"), ...history.restarts.map(noteItem));
  draw($("preemptions"), ...history.preemptions.map(noteItem));
  draw($("tree"), branch(status.tree));
}

function showChart(name, history, blank) {
  const { points, recent } = history[name], spell = SPELLINGS[name], peak = Math.max(...points);
  const bars = points.map((x, i) => (x ? `M${i} 0v${-x / peak}h1V0z` : "")).join("");
  const labels = [`${history.span_s / 60} min ago`, peak ? `peak ${spell(peak)}` : "", "now"];
  draw($(name),
    make("div", { class: "figure", title: `Over the last ${history.recent_s} s` }, recent === null ? blank : spell(recent)),
    make("svg", { viewBox: `0 -1 ${points.length} 1`, preserveAspectRatio: "none" }, make("path", { d: bars })),
    make("div", { class: "axis" }, ...labels.map((label) => make("span", {}, label))),
  );
}

function showPool(cells, blocks) {
  const key = (name) => make("span", { class: "key", style: `--colour: var(--${name})` }, `${count(blocks[name])} ${name}`);
  draw($("blocks"), several(blocks.total, "block"), ...["held", "cached", "free"].map(key));
  draw($("pool"), ...cells.map(([free, cached, held]) => {
    const [heldTo, cachedTo] = [held, held + cached].map((n) => percent(n / (free + cached + held)));
    return make("i", { style: `--held-to: ${heldTo}; --cached-to: ${cachedTo}`, title: `${held} held, ${cached} cached, ${free} free` });
  }));
}

function replicaItem({ number, state, backend, restarts, num_choices, blocks }, workers) {
  const pids = workers.filter((worker) => worker.replica === number).map((worker) => worker.pid);
  return make("li", {},
    make("div", { class: "load" },
      make("span", {}, `Replica ${number} `, make("span", { class: state }, state)),
      make("span", {}, `${several(num_choices, "choice")}, ${percent(blocks.held / blocks.total)} of its pool`),
    ),
    dim(`${backend} · worker${pids.length > 1 ? "s" : ""} ${pids.join(", ")}`, ` · ${several(restarts, "restart")}`),
  );
}

function loadItems({ rows, num_more }) {
  const item = ([name, running, waiting, blocks]) => make("li", { class: "load", "data-key": name },
    quote(name),
    make("span", {}, `${count(running)} running, ${count(waiting)} waiting, ${several(blocks, "block")}`),
  );
  return [...rows.map(item), ...(num_more ? [make("li", { class: "dim" }, `and ${count(num_more)} more`)] : [])];
}

function noteItem({ number, ago_s, request_id, text }) {
  return make("li", { "data-key": number }, dim(`${time(ago_s)} ago `), ...(request_id ? [quote(request_id), " "] : []), text);
}

function branch({ name, children }) {
  const [, id] = name.match(/^request (.*)$/s) ?? [];
  const label = id === undefined ? [name] : ["request ", quote(id)];
  return make("li", { "data-key": name }, ...label, make("ul", {}, ...children.map(branch)));
}
