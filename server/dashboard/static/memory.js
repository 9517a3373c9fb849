// A map of each pool on the device, by conversation, and every tier in bytes.

import { bytes, colourOf, count, h, table } from "./view.js";

const CELLS = 320;
const POOLS = { attention: "Attention", window: "Windows", recurrent: "Recurrent snapshots" };

function nameOf(conversation, titles) {
  if (conversation === "shared") return "Shared by several";
  return conversation ? titles.get(conversation) || `Conversation ${conversation}` : "Other requests";
}

/** Whoever holds anything gets at least one cell. */
function drawPool(kind, pool, holdings, titles, blockSize) {
  const total = Math.min(CELLS, pool.blocks.total);
  const perCell = pool.blocks.total / total;
  const cells = holdings.flatMap(({ conversation, ...states }) =>
    Object.entries(states).flatMap(([state, blocks]) =>
      Array.from({ length: blocks && Math.max(1, Math.round(blocks / perCell)) }, () =>
        h(`i.${colourOf(conversation)}.${state}`, { title: nameOf(conversation, titles) }),
      ),
    ),
  );
  const free = Array.from({ length: Math.max(0, total - cells.length) }, () => h("i.free"));
  const blockBytes = pool.bytes.total / pool.blocks.total;
  const size = kind === "recurrent" ? count(pool.blocks.total) : `${count(pool.blocks.total * blockSize)} tokens`;
  const legend = holdings.map(({ conversation, in_use, cached }) =>
    h("span", h(`i.${colourOf(conversation)}`), h("bdi", nameOf(conversation, titles)), h("b", bytes((in_use + cached) * blockBytes))),
  );
  return h(
    "div.pool",
    h("h3", `${POOLS[kind]}: ${size}`, h("span.note", ` a square is about ${bytes(perCell * blockBytes)}`)),
    h("div.map", { role: "img", ariaLabel: `${count(pool.blocks.free)} of ${count(pool.blocks.total)} blocks are free` }, cells, free),
    h("p.legend", legend),
  );
}

export function drawMemory(place, cache, holdings, titles) {
  const pools = Object.entries(cache.tiers.device.pools);
  const rows = Object.entries(cache.tiers).map(([name, tier]) => [
    name,
    ...["in_use", "cached", "free", "total"].map((state) => bytes(tier.bytes[state])),
  ]);
  place.replaceChildren(
    h("div", pools.map(([kind, pool]) => drawPool(kind, pool, holdings[kind], titles, cache.block_size))),
    h(
      "div",
      table(
        ["Tier", h("span", h("i.others.in_use"), "In use"), h("span", h("i.others.cached"), "Cached"), h("span", h("i.free"), "Free"), "Total"],
        rows,
      ),
    ),
  );
}
