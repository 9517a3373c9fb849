// Polls the server, and draws again only the sections that changed: the browser may share its cores with the model.

import { drawConversations } from "./conversations.js";
import { drawMemory } from "./memory.js";
import { drawTotals } from "./totals.js";
import { drawTurn } from "./turn.js";
import { count } from "./view.js";

const IDLE_POLL_MS = 1500;
const BUSY_POLL_MS = 5000; // while a model on a CPU is at work
const find = (selector) => document.querySelector(selector);

let run = null;
let turns = [];
let selected = null;
let pause = IDLE_POLL_MS;
const drawn = new Map();

/** The link's secret is in its fragment, which no relay or log gets to see. It is then taken out of the address. */
function keepSecret() {
  const secret = /^#secret=([\w-]+)$/.exec(location.hash)?.[1];
  if (!secret) return false;
  localStorage.setItem("secret", secret);
  history.replaceState(null, "", location.pathname);
  return true;
}

/** Null if it is not there. */
async function load(path) {
  const key = sessionStorage.getItem("key");
  const headers = { "x-api-key": key ?? "", "x-dashboard-secret": localStorage.getItem("secret") ?? "" };
  const response = await fetch(`dashboard/${path}`, { headers });
  if (response.status === 404) return null;
  if (!response.ok) throw Object.assign(new Error(response.statusText), { status: response.status });
  return response.json();
}

function whenChanged(name, value, draw) {
  const text = JSON.stringify(value);
  if (drawn.get(name) !== text) draw();
  drawn.set(name, text);
}

async function select(turn, { reveal }) {
  selected = turn;
  drawList();
  const details = await load(`turns/${turn.id}`);
  if (selected !== turn) return;
  drawTurn(find("#turn"), turn, details, (place) => load(`turns/${turn.id}/messages/${place}`));
  if (reveal) find("#turn").scrollIntoView({ block: "nearest" });
}

function drawList() {
  drawConversations(find("#conversations > div"), turns, selected, (turn) => select(turn, { reveal: true }));
}

async function refresh() {
  const overview = await load(`overview?after=${turns.at(-1)?.id ?? 0}`);
  if (run && run !== overview.run) return location.reload();
  run = overview.run;
  turns = [...turns, ...overview.turns].slice(-overview.kept_turns);

  const { model, context, cache, holdings, totals } = overview;
  find("#locked").hidden = overview.shows_text;
  pause = cache.device === "cpu" && cache.tiers.device.blocks.in_use ? BUSY_POLL_MS : IDLE_POLL_MS;
  whenChanged("about", [model, context], () => {
    find("#about").textContent = `${model} on ${cache.device}, with a window of ${count(context)} tokens`;
  });
  whenChanged("turns", totals, () => {
    drawTotals(find("#totals"), totals);
    drawList();
  });
  whenChanged("memory", [cache, holdings, totals.turns], () => {
    const titles = new Map(turns.map((turn) => [turn.conversation, turn.title]));
    drawMemory(find("#pools"), find("#tiers"), cache, holdings, titles);
  });
  if (!selected && turns.length) await select(turns.at(-1), { reveal: false });
}

function showStatus(status) {
  whenChanged("status", status, () => {
    Object.assign(find("#status"), { textContent: status, className: status === "live" ? "live" : "" });
    find("#key").hidden = !status.includes("key");
    find("main").hidden = status.includes("key") || !run;
  });
}

async function poll() {
  try {
    if (!document.hidden || !run) await refresh();
    showStatus("live");
  } catch (error) {
    if (error.status === 401) return showStatus(sessionStorage.getItem("key") ? "that key is not valid" : "needs a key");
    showStatus("the server does not answer");
  }
  setTimeout(poll, pause);
}

find("#key").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header takes only these characters, so a key with others cannot be right.
  sessionStorage.setItem("key", find("#key-text").value.trim().replace(/[^ -\xff]/g, "?"));
  location.reload();
});
addEventListener("hashchange", () => keepSecret() && location.reload());
keepSecret();
poll();
