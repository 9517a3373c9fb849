// What the cache and compression have saved since the server started.

import { count, counted, duration, h, percent } from "./view.js";

function card(title, figure, note, isEstimate) {
  return h("div.card", h("h2", title, isEstimate && h("span.tag", "estimate")), h("p.figure", figure), h("p.note", note));
}

export function drawTotals(place, totals) {
  const prompt = totals.reused_tokens + totals.computed_tokens;
  const compression = totals.seconds_saved_by_compression;
  place.replaceChildren(
    card(
      "Prompt tokens reused",
      percent(totals.reused_tokens, prompt),
      `${count(totals.reused_tokens)} of ${count(prompt)}, with ${count(totals.warm_turns)} of ${counted(totals.turns, "turn")} warm.`,
    ),
    card(
      "Prefill saved by the cache",
      duration(totals.seconds_saved_by_cache),
      `Reading prompts took ${duration(totals.prefill_seconds)}. This is the reused tokens at that speed.`,
      true,
    ),
    card(
      "Prefill saved by compression",
      duration(compression),
      compression < 0
        ? "Rewriting history has cost more than shorter prompts saved."
        : `Prompts were ${percent(totals.original_tokens - prompt, totals.original_tokens)} shorter.`,
      true,
    ),
    card(
      "A provider would have billed",
      `${count(totals.billed_tokens)} tokens`,
      `With cached tokens at a tenth of the price. Without compression ${count(totals.billed_without_compression)}; ` +
        `with no cache either, ${count(totals.original_tokens)}.`,
      true,
    ),
  );
}
