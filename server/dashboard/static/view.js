// Building blocks of every section. Text only ever enters the page as text nodes, never as markup.

/** `name` is a tag and its classes, as in "p.note". A plain object among the children sets properties. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of children.flat()) {
    if (child?.constructor === Object) Object.assign(element, child);
    else if (child) element.append(child);
  }
  return element;
}

/** A bar whose whole width is `scale`, from [class, amount, hint] triples. */
export function bar(segments, scale) {
  const parts = segments.filter(([, amount]) => amount > 0).map(([kind, amount, title]) => {
    const part = h(`i.${kind}`, { title });
    part.style.width = `${(100 * amount) / scale}%`;
    return part;
  });
  return h("span.bar", parts);
}

export function table(headings, rows) {
  const line = (tag, cells) => h("tr", cells.map((cell) => h(tag, cell)));
  return h("table", h("thead", line("th", headings)), h("tbody", rows.map((cells) => line("td", cells))));
}

const wholeNumbers = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
export const count = (number) => wholeNumbers.format(number);
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${Math.round((100 * part) / (whole || 1))}%`;

export function duration(seconds) {
  const size = Math.abs(seconds);
  if (size < 1) return `${Math.round(1000 * seconds)} ms`;
  return size < 120 ? `${seconds.toFixed(1)} s` : `${count(seconds / 60)} min`;
}

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(size || 1) / 10));
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

const COLOURS = 8;
const colours = new Map();

/** A conversation keeps its colour class, in the map and in the list. */
export function colourOf(conversation) {
  if (conversation === "shared" || !conversation) return conversation || "others";
  if (!colours.has(conversation)) colours.set(conversation, `c${colours.size % COLOURS}`);
  return colours.get(conversation);
}

const REASONS = {
  new: "this is the conversation's first turn here",
  tools_changed: "the tools changed",
  system_changed: "the system prompt changed",
  message_changed: "an earlier message changed",
  template_rewrote: "the chat template wrote earlier turns differently",
  recompacted: "history was compressed anew",
  evicted: "the previous turn's states were evicted",
  expired: "the previous turn's states had expired",
};

/** Why a turn was not warm. The server's own sentence lasts only as long as the turn's text. */
export function missInWords(turn) {
  const words = turn.detail ?? REASONS[turn.reason];
  return words && `${words[0].toUpperCase()}${words.slice(1)}.`;
}
