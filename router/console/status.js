// The cluster's status line, the outage notice, and the sign-in card.

import { adminKey } from "./api.js";
import { h } from "./dom.js";
import { sentence, timeOfDay } from "./format.js";
import { badge, keyForm } from "./parts.js";

export function status(cluster) {
  return [
    h("span.model", { title: cluster.model }, cluster.model),
    h("span", { role: "status" }, badge(cluster.state)),
    h("span.weights.dim", null, "weights ", cluster.weight_version),
  ];
}

export function outage(error, seenS) {
  const advice = `This is the cluster as of ${timeOfDay(seenS)}. The console keeps trying.`;
  return h("p.notice", null, h("strong", null, sentence(error.message)), " ", advice);
}

/** The card that replaces the dashboard when the router is unreachable or denies access. */
export function gate(error, whenKeyGiven) {
  const card = (title, ...body) => h("div.panel", null, h("h2", null, title), body);
  const flag = h("code", null, "--admin-key");
  switch (error.status) {
    case 401:
      return card(
        "Sign in",
        h("p", null, "The console takes the router's ", flag, ". It is kept in this tab only."),
        keyForm("Admin key", adminKey, whenKeyGiven),
      );
    case 403:
      return card(
        "The console is locked",
        h("p", null, sentence(error.message)),
        h("p", null, "Start the router with ", flag, ", and then sign in here."),
      );
    default:
      return card(
        "No word from the router",
        h("p", null, sentence(error.message), " The console keeps trying."),
      );
  }
}
