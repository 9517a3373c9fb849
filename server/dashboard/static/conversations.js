// A bar for each turn. Only the latest conversations and turns are drawn until more are asked for.

import { bar, colourOf, count, counted, duration, h, missInWords } from "./view.js";

const FIRST_CONVERSATIONS = 6;
const FIRST_TURNS = 12;
const GROWTH = 4;

let shownConversations = FIRST_CONVERSATIONS;
const shownTurns = new Map();

export function turnBar(turn, scale) {
  const compressed = turn.original_tokens - turn.prompt_tokens;
  return bar(
    [
      ["reused", turn.reused_tokens, `${count(turn.reused_tokens)} reused`],
      ["computed", turn.computed_tokens, `${count(turn.computed_tokens)} computed`],
      ["compressed", compressed, `${count(compressed)} compressed away`],
    ],
    scale,
  );
}

export function turnFigures(turn) {
  const compressed = turn.original_tokens - turn.prompt_tokens;
  return [
    `${count(turn.reused_tokens)} reused`,
    `${count(turn.computed_tokens)} computed`,
    ...(compressed > 0 ? [`${count(compressed)} compressed away`] : []),
    `first token in ${duration(turn.first_token_ms / 1000)}`,
  ].join(" · ");
}

export const widthOf = (turn) => Math.max(turn.original_tokens, turn.prompt_tokens);

function drawRow(turn, scale, isSelected, onSelect) {
  return h(
    "button.row",
    { id: `turn-${turn.id}`, ariaPressed: String(isSelected), onclick: () => onSelect(turn) },
    h("span.number", String(turn.number)),
    h(`span.tag.${turn.turn}`, turn.turn),
    turnBar(turn, scale),
    h("span.note", turnFigures(turn)),
    turn.reason && h("span.why", missInWords(turn)),
  );
}

export function drawConversations(place, turns, selected, onSelect) {
  const more = (text, widen) => {
    const onclick = () => {
      widen();
      drawConversations(place, turns, selected, onSelect);
    };
    return h("button.more", { onclick }, text);
  };
  const latestFirst = [...Map.groupBy(turns.toReversed(), (turn) => turn.conversation)];
  const sections = latestFirst.slice(0, shownConversations).map(([id, own]) => {
    const shown = own.slice(0, shownTurns.get(id) ?? FIRST_TURNS).reverse();
    const scale = Math.max(...shown.map(widthOf));
    return h(
      "article",
      h(
        "h3",
        h(`i.${colourOf(id)}`),
        h("bdi", own[0].title || `Conversation ${id}`),
        h("span.note", new Date(1000 * own[0].time).toLocaleTimeString()),
      ),
      own.length > shown.length &&
        more(counted(own.length - shown.length, "earlier turn"), () => shownTurns.set(id, GROWTH * shown.length)),
      shown.map((turn) => drawRow(turn, scale, turn === selected, onSelect)),
    );
  });
  if (latestFirst.length > sections.length) {
    sections.push(more(counted(latestFirst.length - sections.length, "older conversation"), () => (shownConversations *= GROWTH)));
  }
  const nothing = h("p.empty", "No turns yet. Run ", h("code", "hotzone chat"), ", or point an agent here with ", h("code", "hotzone connect"), ".");
  const focused = document.activeElement.id;
  place.replaceChildren(...(sections.length ? sections : [nothing]));
  if (focused.startsWith("turn-")) document.getElementById(focused)?.focus({ preventScroll: true });
}
