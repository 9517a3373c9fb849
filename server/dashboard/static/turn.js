// One turn: what fills its context, where it left the cached prompt, and what compression did.

import { turnBar, turnFigures, widthOf } from "./conversations.js";
import { bar, count, h, missInWords, percent } from "./view.js";

const GONE =
  "The text of this turn is no longer kept, or is not shown here: " +
  "what was sent with no API key, or with a cache_salt, needs the link that the server printed when it started.";

/** Its content is made when it is first opened. */
function unfolding(summary, makeContent) {
  const details = h("details", h("summary", summary));
  details.addEventListener("toggle", async () => details.append(await makeContent()), { once: true });
  return details;
}

function drawDivergence({ token, common, was, now, then }) {
  const line = (text) => text.replaceAll("\n", "↵");
  const version = (label, tag, text) =>
    h("p.version", h("b", label), h("samp", `…${line(common)}`, h(tag, line(text)), `${line(then)}…`));
  return [h("h3", `The prompt left the cached one at token ${count(token)}`), version("Was", "del", was), version("Now", "ins", now)];
}

function drawPart(part, loadMessage) {
  const shrunk = part.original_tokens > part.tokens;
  const summary = [
    h("bdi", part.kind === "definition" && h("b", `${part.name} `), part.preview || part.name || "(empty)"),
    h("span.amount", shrunk && h("span.note", `${count(part.original_tokens)} → `), count(part.tokens)),
  ];
  if (part.place === null || part.kind === "assistant") return h("p.part", summary);
  return unfolding(summary, async () => {
    const text = await loadMessage(part.place);
    if (!text) return h("p.note", GONE);
    if (!shrunk) return h("pre", text.given);
    const side = (title, tokens, content) => h("div", h("h4", `${title}: ${count(tokens)} tokens`), h("pre", content));
    return h("div.sides", side("As sent", part.original_tokens, text.sent), side("As the model got it", part.tokens, text.given));
  });
}

function drawContext({ prompt_tokens: total, window, crowded, kinds, parts }, loadMessage) {
  const groups = kinds.filter(({ tokens }) => tokens > 0).map(({ kind, title, tokens }) => {
    const own = parts.filter((part) => part.kind === kind);
    const summary = [h("span", h(`i.${kind}`), title), h("span.amount", count(tokens), h("span.share", percent(tokens, total)))];
    if (!own.length) return h("p.part", summary);
    const group = unfolding(summary, () => h("div.parts", own.map((part) => drawPart(part, loadMessage))));
    group.open = kind === "definition" ? own.length <= 6 : kind === "tool";
    return group;
  });
  return [
    h("h3", `What fills the context: ${count(total)} tokens, ${percent(total, window)} of the window`),
    h("p.window", bar(kinds.map(({ kind, title, tokens }) => [kind, tokens, `${title}: ${count(tokens)}`]), window)),
    crowded && h("p.warning", { role: "alert" }, "More than 70% of the window is full. The agent will soon have to drop or summarise its history."),
    h("div.kinds", groups),
  ];
}

export function drawTurn(place, turn, details, loadMessage) {
  const content = h(
    "div",
    h("h2", `Turn ${turn.number}`, h(`span.tag.${turn.turn}`, turn.turn), h("bdi.note", turn.title)),
    turnBar(turn, widthOf(turn)),
    h("p.note", turnFigures(turn)),
    h("p", missInWords(turn) ?? "The previous prompt was reused, and only what is new was computed."),
    details?.divergence && drawDivergence(details.divergence),
    details ? drawContext(details, loadMessage) : h("p.note", GONE),
  );
  place.replaceChildren(content);
  place.hidden = false;
}
