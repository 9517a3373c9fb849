// A map of each pool on the device, by conversation, and every tier in bytes.

import { bytes, colourOf, count, h, table } from "./view.js";

const CELLS = 320;
const POOLS = { attention: "KV pool", window: "Pool for windowed layers", recurrent: "Pool for recurrent layers" };

function nameOf(conversation, titles) {
  if (conversation === "shared") return "Shared by several";
  return conversation ? titles.get(conversation) || `Conversation ${conversation}` : "Other requests";
}

/** Whoever holds anything gets at least one cell. Only the cells that differ are touched. */
function drawMap(map, pool, holdings, titles) {
  const perCell = pool.blocks.total / map.children.length;
  const held = holdings.flatMap(({ conversation, ...states }) =>
    Object.entries(states).flatMap(([state, blocks]) =>
      Array(blocks && Math.max(1, Math.round(blocks / perCell))).fill({
        className: `${colourOf(conversation)} ${state}`,
        title: nameOf(conversation, titles),
      }),
    ),
  );
  [...map.children].forEach((cell, index) => {
    const wanted = held[index] ?? { className: "free", title: "Free" };
    if (cell.className !== wanted.className || cell.title !== wanted.title) Object.assign(cell, wanted);
  });
}

function emptyPool(kind, { blocks, bytes: sizes }, blockSize) {
  const cells = Math.min(CELLS, blocks.total);
  const room = kind === "recurrent" ? `${count(blocks.total)} snapshots` : `${count(blocks.total * blockSize)} tokens`;
  return h(
    `div.pool.${kind}`,
    h("h3", `${POOLS[kind]}: room for ${room}`, h("span.note", `a square is about ${bytes(sizes.total / cells)}`)),
    h("div.map", { ariaHidden: "true" }, Array.from({ length: cells }, () => h("i"))),
    h("p.legend"),
  );
}

export function drawMemory(pools, tiers, cache, holdings, titles) {
  for (const [kind, pool] of Object.entries(cache.tiers.device.pools)) {
    const place = pools.querySelector(`.${kind}`) ?? pools.appendChild(emptyPool(kind, pool, cache.block_size));
    const legend = holdings[kind].map(({ conversation, in_use, cached }) => {
      const size = ((in_use + cached) * pool.bytes.total) / pool.blocks.total;
      return h("span", h(`i.${colourOf(conversation)}`), h("bdi", nameOf(conversation, titles)), h("b", bytes(size)));
    });
    drawMap(place.querySelector(".map"), pool, holdings[kind], titles);
    place.querySelector(".legend").replaceChildren(...legend);
  }
  const key = (classes, text) => h("span", h(`i.${classes}`), text);
  const headings = ["Tier", key("others.in_use", "In use"), key("others.cached", "Cached"), key("free", "Free"), "Total"];
  const rows = Object.entries(cache.tiers).map(([name, tier]) => [
    name,
    ...["in_use", "cached", "free", "total"].map((state) => bytes(tier.bytes[state])),
  ]);
  tiers.replaceChildren(table(headings, rows));
}
