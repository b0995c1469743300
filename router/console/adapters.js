// The cluster's LoRA adapters, and what a node's slots are doing.

import { h } from "./dom.js";
import { bytes, count, counted } from "./format.js";

/** The list of adapters under the pools, or nothing if none is loaded. */
export function adapterList(adapters) {
  if (!adapters?.length) return null;
  const item = ({ name, version, rank, size_bytes: size, nodes }) =>
    h(
      "li",
      { key: name },
      h("b", null, name),
      h("span.dim", null, `version ${version} · rank ${rank} · ${bytes(size)}`),
      h("span.dim", { title: nodes.join(", ") }, `on ${counted(nodes.length, "node")}`),
    );
  return h(
    "details.adapters",
    { key: "adapters" },
    h("summary", null, counted(adapters.length, "adapter")),
    h("ul", null, adapters.toSorted((a, b) => a.name.localeCompare(b.name)).map(item)),
  );
}

/** A line for a node's card, or nothing while no adapter has work there. */
export function slotUse(lora) {
  if (!lora?.running.length) return null;
  const waiting = lora.waiting.length ? ` · ${count(lora.waiting.length)} waiting` : "";
  const text = `${count(lora.running.length)} of ${counted(lora.max_loras, "adapter slot")}`;
  return h("p.slots.dim", { title: [...lora.running, ...lora.waiting].join(", ") }, text, waiting);
}
