// Asks before a node is drained, and says so if a drain or its undoing fails.

import { tellNode } from "./api.js";
import { h, render, submitted } from "./dom.js";
import { problem } from "./parts.js";

export class Drain {
  #dialog;
  #whenDone;

  constructor(dialog, whenDone) {
    this.#dialog = dialog;
    this.#whenDone = whenDone;
    dialog.onclose = () => dialog.open || render(dialog);
  }

  ask(node, nodes, failure = null) {
    const decodes = (each) => each.role !== "prefill" && each.state === "ready";
    const isLast = decodes(node) && nodes.filter(decodes).length === 1;
    const drain = submitted((query) =>
      this.#tell(node, "drain", query, (message) => this.ask(node, nodes, message)),
    );
    const grace = { name: "grace_s", type: "number", min: 0, step: "any" };
    this.#show(
      h(
        "form",
        { onsubmit: drain },
        h("h2", { id: "drain-title" }, "Drain ", node.id, "?"),
        h(
          "p",
          null,
          "It takes no new work. What it has not finished ",
          "when the grace period ends is replayed elsewhere.",
        ),
        isLast &&
          h("p.notice", null, "No other node can decode. Requests will wait, and then fail."),
        h(
          "label",
          null,
          "Grace period in seconds",
          h("input", { ...grace, placeholder: "The router's --grace-period" }),
        ),
        problem(failure),
        h("div.buttons", null, this.#closer("Cancel"), h("button.danger", null, "Drain")),
      ),
    );
  }

  undo(node) {
    this.#tell(node, "undrain", {}, (message) =>
      this.#show(
        h("h2", { id: "drain-title" }, "Could not undrain ", node.id),
        problem(message),
        h("div.buttons", null, this.#closer("Close")),
      ),
    );
  }

  async #tell(node, verb, query, whenFailed) {
    try {
      await tellNode(node.id, verb, query);
      this.#dialog.close();
    } catch (error) {
      whenFailed(error.message);
    }
    this.#whenDone();
  }

  /** It has the focus at first, so that a second Enter drains nothing. */
  #closer(label) {
    const close = () => this.#dialog.close();
    return h("button", { type: "button", autofocus: true, onclick: close }, label);
  }

  #show(...content) {
    render(this.#dialog, content);
    if (!this.#dialog.open) this.#dialog.showModal();
  }
}
