// The list of this router's requests. Each row opens its waterfall.

import { getRequests } from "./api.js";
import { linkTo } from "./detail.js";
import { h, render, submitted } from "./dom.js";
import { count, counted, duration, timeOfDay } from "./format.js";
import { badge, empty } from "./parts.js";

const NONE_YET = ["No requests yet", "Send one to the API, or ask something in the chat."];
const VIEWS = {
  recent: { label: "Recent", none: NONE_YET },
  slowest: { label: "Slowest start", none: NONE_YET },
  longest: { label: "Longest", none: NONE_YET },
  troubled: {
    label: "Troubled",
    none: ["No trouble", "No recent request has failed or been replayed."],
  },
};
const COLUMNS = ["Request", "State", "Arrived", "Tokens", "First token", "Total", "Timeline"];

/** Fetches and draws the request list in the selected view. */
export class Requests {
  #root;
  #refreshNow;
  #view = "recent";
  #shown = { view: this.#view, rows: [] };

  constructor(root, refreshNow) {
    this.#root = root;
    this.#refreshNow = refreshNow;
  }

  async refresh() {
    const view = this.#view;
    const { requests } = await getRequests(view);
    const nowS = Date.now() / 1000;
    let rows = requests.map((request) => ({ ...request, arrivedS: nowS - request.age_s }));
    const isHeld = view === this.#shown.view && this.#isInUse();
    if (isHeld) rows = this.#shown.rows.map((old) => rows.find(({ id }) => id === old.id) ?? old);
    this.#shown = { view, rows, isHeld };
    this.#draw();
  }

  /** Whether a row has the pointer or the focus. The rows then keep their order. */
  #isInUse() {
    const isPointedAt =
      matchMedia("(hover: hover)").matches && this.#root.querySelector("tbody:hover");
    return Boolean(isPointedAt || this.#root.querySelector("tbody :focus-visible"));
  }

  #draw() {
    const { view, rows, isHeld } = this.#shown;
    const longestMs = Math.max(...rows.map((row) => row.duration_ms), 1);
    const find = submitted(({ id }) => location.assign(linkTo(id.trim())));
    const field = { name: "id", required: true, autocomplete: "off", placeholder: "Find by id" };
    const table = h(
      "table",
      null,
      h(
        "thead",
        null,
        h(
          "tr",
          null,
          COLUMNS.map((name) => h("th", null, name)),
        ),
      ),
      h(
        "tbody",
        { onkeydown: moveFocus },
        rows.map((each, index) => row(each, index, longestMs)),
      ),
    );
    render(
      this.#root,
      h(
        "div.heading",
        null,
        h("h2", null, "Requests"),
        h(
          "div.views",
          { role: "group", "aria-label": "View" },
          Object.keys(VIEWS).map((name) => this.#tab(name)),
        ),
        h("span.dim.held", null, isHeld && "Held still"),
        h(
          "form",
          { role: "search", onsubmit: find },
          h("input", { ...field, "aria-label": field.placeholder }),
        ),
      ),
      rows.length ? h("div.rows", { key: view }, table) : empty(...VIEWS[view].none),
    );
  }

  #tab(view) {
    const choose = () => {
      this.#view = view;
      this.#draw();
      this.#refreshNow();
    };
    const props = { "aria-pressed": String(view === this.#view), onclick: choose };
    return h("button", props, VIEWS[view].label);
  }
}

function row(request, index, longestMs) {
  const { id, replays, prompt_tokens, completion_tokens } = request;
  const kind = /^\w+-/.exec(id)?.[0] ?? ""; // a prefix like "chatcmpl-", hidden on narrow screens
  const name = [h("span.kind.dim", null, kind), id.slice(kind.length)];
  return h(
    "tr",
    { key: id },
    h("td", null, h("a", { href: linkTo(id), title: id, tabindex: index ? -1 : 0 }, name)),
    h(
      "td",
      null,
      badge(request.state),
      replays > 0 && h("span.replays", { title: counted(replays, "replay") }, `↻${replays}`),
    ),
    h("td.dim", null, timeOfDay(request.arrivedS)),
    h("td", null, count(prompt_tokens), h("span.dim", null, " → "), count(completion_tokens)),
    h("td", null, duration(request.first_token_ms)),
    h("td", null, duration(request.duration_ms)),
    h("td", null, timeline(request, longestMs)),
  );
}

function timeline({ placed_ms, first_token_ms, duration_ms }, longestMs) {
  const [placed, first] = [placed_ms ?? duration_ms, first_token_ms ?? duration_ms];
  const lengthsMs = { queue: placed, prefill: first - placed, decode: duration_ms - first };
  const phaseBar = ([kind, ms]) =>
    ms > 0 && h("i", { class: kind, style: { width: `${(100 * ms) / longestMs}%` } });
  return h("div.timeline", null, Object.entries(lengthsMs).map(phaseBar));
}

/** Moves the focus between rows with the arrow keys. The whole list is one Tab stop. */
function moveFocus(event) {
  const [rows, here] = [event.currentTarget, event.target.closest("tr")];
  const next = {
    ArrowDown: here.nextElementSibling ?? here,
    ArrowUp: here.previousElementSibling ?? here,
    Home: rows.firstElementChild,
    End: rows.lastElementChild,
  }[event.key];
  if (!next) return;
  event.preventDefault();
  next.querySelector("a").focus();
}
