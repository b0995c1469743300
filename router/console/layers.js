// Draws a hand-off layer by layer. Each layer's KV is sent while the next layer computes.
// These times are on the prefill node's clock, so they have an axis of their own.

import { h } from "./dom.js";
import { bytes, counted, duration } from "./format.js";
import { legend } from "./parts.js";

/** Draws one attempt's hand-off. `title` names the attempt, if the request had several. */
export function layers({ layers, transport, sent_tokens, sent_bytes }, title) {
  const last = layers.at(-1);
  const endMs = Math.max(last.sent_ms, last.computed_ms);
  const bar = (kind, fromMs, toMs) => {
    const share = (ms) => `${(100 * Math.max(ms, 0)) / (endMs || 1)}%`;
    return h("i", { class: kind, style: { left: share(fromMs), width: share(toMs - fromMs) } });
  };
  const layer = ({ computed_ms, sent_ms }, index) =>
    h(
      "div.layer",
      {
        title: `Layer ${index}: ready at ${duration(computed_ms)}, landed at ${duration(sent_ms)}`,
      },
      bar("prefill", layers[index - 1]?.computed_ms ?? 0, computed_ms),
      bar("transfer", computed_ms, sent_ms),
    );
  const sent = `${counted(sent_tokens, "token")}, ${bytes(sent_bytes)} by ${transport}`;
  const exposed = duration(endMs - last.computed_ms);
  const description = `${counted(layers.length, "layer")} of the last chunk, in ${duration(endMs)}`;
  return h(
    "figure.layers",
    null,
    h(
      "figcaption",
      null,
      h("h3", null, "Hand-off", title && h("span.dim", null, ` · ${title}`)),
      legend(["prefill", "compute"], ["transfer", "transfer"]),
    ),
    h(
      "p.dim",
      null,
      `${sent}, done `,
      h("b", null, exposed),
      " after the computing.",
    ),
    h(
      "div.stairs",
      { role: "img", "aria-label": description, style: { "--layers": layers.length } },
      layers.map(layer),
    ),
    h(
      "p.axis",
      null,
      h("span", null, `${counted(layers.length, "layer")} of the last chunk`),
      h("span", null, duration(endMs)),
    ),
  );
}
