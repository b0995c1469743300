// A node's card: its state, its blocks, its load, and the button that drains it.

import { slotUse } from "./adapters.js";
import { h } from "./dom.js";
import { count, percent, rate } from "./format.js";
import { badge, figure, nodeName } from "./parts.js";

export const BLOCK_STATES = ["held", "cached", "quarantined", "free"];

export function nodeCard(node, rates, { drain, undrain, highlight }) {
  const isDraining = node.state === "draining";
  const verb = isDraining ? "Undrain" : "Drain";
  const [enter, leave] = [() => highlight(true), () => highlight(false)];
  const button = {
    "aria-label": `${verb} ${node.id}`,
    onclick: isDraining ? undrain : drain,
    onfocus: () => requestAnimationFrame(enter), // deferred, since a render can move the focus
    onblur: () => requestAnimationFrame(leave),
  };
  return h(
    "li.node",
    {
      key: node.incarnation,
      class: node.state === "ready" ? "ready" : "unready",
      "data-id": node.id,
      onpointerenter: enter,
      onpointerleave: leave,
    },
    h("h4", { title: `${node.id} on ${node.host}, at ${node.address}` }, nodeName(node.id)),
    badge(node.state),
    blocks(node.blocks),
    h(
      "dl.load",
      null,
      figure("running", count(node.running)),
      figure("waiting", count(node.waiting)),
      figure("busy", percent(rates.busy)),
      figure("tokens/s", rate(rates.tokensPerS)),
    ),
    h("button.quiet", button, verb),
    slotUse(node.lora),
    node.mismatch ? h("p.mismatch", null, "Has another checkpoint: ", node.mismatch) : null,
  );
}

function blocks(counts) {
  const present = BLOCK_STATES.filter((state) => state !== "quarantined" || counts[state]);
  const text = present.map((state) => `${count(counts[state])} ${state}`).join(" · ");
  const share = (state) =>
    h("i", {
      class: counts[state] ? `${state} some` : state,
      style: { "flex-grow": counts[state] / (counts.total || 1) },
    });
  return h(
    "div.blocks",
    { title: `Blocks: ${text}` },
    h("div.meter", null, BLOCK_STATES.map(share)),
    h("p", null, text),
  );
}
