// Draws where a prompt's KV came from, and says why and at which token reuse ended.

import { h } from "./dom.js";
import { count, percent, sum } from "./format.js";
import { legend } from "./parts.js";

const SOURCES = ["device", "host", "peer", "store", "computed"];
const REASONS = {
  new: ["New at", "No recent prompt had these tokens."],
  diverged: [
    "Diverged at",
    "An earlier prompt differs here or in the next 15 tokens. If this is a timestamp or an id, " +
      "move it to the end of the prompt.",
  ],
  evicted: ["Evicted at", "These tokens were computed before, and no node had them any longer."],
  placed_elsewhere: [
    "Placed elsewhere at",
    "Another node had these tokens. Loading them would have been slower, or failed.",
  ],
  weights_changed: ["Weights changed at", "These tokens were computed before, by other weights."],
};

export function cacheReport({ tokens, miss }) {
  const total = sum(SOURCES, (source) => tokens[source]);
  const used = SOURCES.filter((source) => tokens[source] > 0);
  const share = (number) => `${(100 * number) / total}%`;
  return h(
    "figure.cache",
    null,
    h(
      "figcaption",
      null,
      h("b", null, `${percent(1 - tokens.computed / total)} of the prompt was cached`),
      legend(...used.map((source) => [`from-${source}`, `${source} ${count(tokens[source])}`])),
    ),
    h(
      "div.sources",
      null,
      used.map((source) =>
        h("i", { class: `from-${source}`, style: { width: share(tokens[source]) } }),
      ),
      miss && h("span.miss", { style: { left: share(miss.at_token) } }),
    ),
    miss && explanation(miss),
  );
}

function explanation({ reason, at_token }) {
  const [title, text] = REASONS[reason];
  return h("p.dim", null, h("b", null, `${title} token ${count(at_token)}.`), " ", text);
}
