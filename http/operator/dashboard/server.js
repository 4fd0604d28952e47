// Talking to the server: its state every second, and the operator's actions.
"use strict";

const POLL_MS = 1000;
const PATIENCE_MS = 10000;
const MESSAGE_MS = 8000;

let latest = { phase: "connecting" };
let numAsked = 0, numShown = 0; // so that a slow answer cannot replace a newer one
let messageTimer, messageIsTrouble = false;

function say(...parts) {
  $("message").replaceChildren(...parts);
  messageIsTrouble = false;
  clearTimeout(messageTimer);
  if (parts.length) messageTimer = setTimeout(say, MESSAGE_MS);
}

function complain(...parts) {
  say(...parts);
  messageIsTrouble = true;
}

// Gives the `reply`, or else the `trouble` in words. `isRefusal` means that those are creche's own.
async function call(path, options) {
  // Relative, for a proxy's prefix; and from the origin, since fetch refuses an address that holds a password.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { ...options, signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => null);
  if (!response) return { trouble: "the server does not answer" };
  const reply = await response.json().catch(() => null);
  if (response.ok && reply) return { reply };
  if (reply?.error?.message) return { trouble: reply.error.message, isRefusal: true };
  return { trouble: `HTTP ${response.status} came back, with no word from the server` };
}

async function refresh() {
  const number = ++numAsked, asked = rows.filter((row) => !row.ending).map((row) => row.serial);
  const { reply, trouble } = await call(`dashboard/state?shown=${asked.join(".")}`);
  const state = reply ?? { phase: "unreachable", trouble };
  if (number > numShown) {
    numShown = number;
    show(state, asked);
  }
  return state;
}

function show(state, asked) {
  const { name, phase, status, trouble } = state;
  if (messageIsTrouble && phase !== latest.phase) say();
  latest = state;
  $("phase").className = phase;
  draw($("phase"), phase);
  draw($("about"), trouble ?? name);
  document.querySelector("main").className = status ? "" : "stale";
  $("pause").ariaDisabled = !status;
  $("resume").ariaDisabled = !status?.paused;
  $("purge").ariaDisabled = !status;
  if (!status) return;
  // A page that is scrolled to its end would slide down as it got shorter.
  document.body.style.minHeight = isHolding() ? `${document.body.offsetHeight}px` : "";
  showPanels(state);
  showRequests(state, asked);
}

// `intent` and what `report` makes of the reply are both lists of a message's parts.
async function act(intent, path, body, report) {
  // A server that is loading, or frozen, would keep the action and carry it out long afterwards.
  const before = await refresh();
  if (!before.status) return complain("Did not ", ...intent, `: ${before.trouble ?? `the server is ${before.phase}`}.`);
  const { reply, trouble, isRefusal } = await call(path, { method: "POST", body: JSON.stringify(body) });
  if (reply) say(...report(reply));
  else if (isRefusal) complain("Could not ", ...intent, `: ${trouble}.`);
  else complain("Tried to ", ...intent, `, but ${trouble}. It may not have worked.`);
  await refresh();
}

const reportPause = ({ status }) => [status === "paused" ? "Paused. Every request is held until you resume." : "Resumed."];
const reportPurge = ({ aborted }) => [`Aborted ${several(aborted, "request")}.`];

$("pause").onclick = () => act(["pause"], "pause?mode=keep", {}, reportPause);
$("resume").onclick = () => act(["resume"], "resume", {}, reportPause);
$("purge").onclick = () => {
  if (confirm(`Abort every request on ${location.host}?`)) act(["purge"], "abort_requests", {}, reportPurge);
};
(function poll() {
  refresh().finally(() => setTimeout(poll, POLL_MS));
})();
