// The chat panel. Each answer is shown with the waterfall of its request.

import { apiKey, getModels, streamChat } from "./api.js";
import { cacheReport } from "./cache.js";
import { linkTo } from "./detail.js";
import { h, render, submitted } from "./dom.js";
import { counted, duration } from "./format.js";
import { Lookup } from "./lookup.js";
import { empty, keyForm, problem } from "./parts.js";
import { waterfall } from "./waterfall.js";

const NEAR_END_PX = 40;

/** Sends the user's messages to the model, and streams the answers into the panel. */
export class Chat {
  #root;
  #turns = [];
  #hasAccess = null; // whether the router accepts our calls; null until checked
  #answering = null; // the AbortController of the answer that is streaming
  #frame = null;

  constructor(root) {
    this.#root = root;
  }

  async refresh() {
    if (this.#hasAccess === null) await this.#checkAccess();
    const open = this.#turns.filter((turn) => turn.hasRecord && !turn.lookup.isFinal);
    await Promise.all(open.map((turn) => turn.lookup.refresh()));
    if (open.length) this.#draw();
  }

  async #checkAccess() {
    this.#hasAccess = await getModels().then(
      () => true,
      (error) => error.status !== 401,
    );
    this.#draw();
  }

  async #ask(question) {
    const messages = this.#turns
      .filter((turn) => turn.answer)
      .flatMap((turn) => [
        { role: "user", content: turn.question },
        { role: "assistant", content: turn.answer },
      ]);
    messages.push({ role: "user", content: question });
    const lookup = new Lookup(newId());
    const turn = { question, lookup, reasoning: "", answer: "", failure: null, hasRecord: false };
    const { signal } = (this.#answering = new AbortController());
    this.#turns.push(turn);
    this.#draw(true);
    try {
      for await (const delta of streamChat({ messages, request_id: lookup.id }, signal)) {
        turn.hasRecord = true;
        turn.reasoning += delta.reasoning_content ?? "";
        turn.answer += delta.content ?? "";
        this.#drawSoon();
      }
    } catch (error) {
      if (!signal.aborted) turn.failure = error.message;
      if (error.status === 401) this.#hasAccess = false;
    }
    await lookup.refresh();
    turn.hasRecord = true;
    this.#answering = null;
    this.#draw();
  }

  /** Draws on the next frame, since tokens can arrive faster than frames. */
  #drawSoon() {
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#draw();
    });
  }

  #draw(mustScroll = false) {
    const log = () => this.#root.querySelector(".log");
    const before = log();
    const isAtEnd =
      before && before.scrollHeight - before.scrollTop - before.clientHeight < NEAR_END_PX;
    const clear = () => {
      this.#answering?.abort();
      this.#turns = [];
      this.#draw();
      this.#root.querySelector("textarea")?.focus();
    };
    const signIn = async () => {
      await this.#checkAccess();
      this.#root.querySelector("textarea")?.focus();
    };
    const hint = this.#hasAccess
      ? empty("Try the cluster", "Each answer comes with its own waterfall.")
      : empty("The chat needs the API key", "It is the router's --api-key, which clients send.");
    render(
      this.#root,
      h(
        "div.heading",
        null,
        h("h2", null, "Chat"),
        this.#turns.length > 0 && h("button.quiet", { onclick: clear }, "New chat"),
      ),
      h(
        "div.log",
        {
          role: "log",
          "aria-label": "Conversation",
          "aria-busy": String(Boolean(this.#answering)),
        },
        this.#turns.length ? this.#turns.map(turnView) : hint,
      ),
      this.#hasAccess ? this.#composer() : keyForm("API key", apiKey, signIn),
    );
    if (isAtEnd || mustScroll) log().scrollTop = log().scrollHeight;
  }

  #composer() {
    const send = submitted(({ question }, form) => {
      if (this.#answering || !question.trim()) return;
      form.reset();
      this.#ask(question);
    });
    const sendOnEnter = (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      event.target.form.requestSubmit();
    };
    const field = {
      name: "question",
      rows: 1,
      placeholder: "Ask something",
      "aria-label": "Message",
    };
    return h(
      "form.composer",
      { onsubmit: send },
      h("textarea", { ...field, onkeydown: sendOnEnter }),
      this.#answering
        ? h("button", { type: "button", onclick: () => this.#answering?.abort() }, "Stop")
        : h("button.primary", null, "Send"),
    );
  }
}

function turnView({ question, reasoning, answer, failure, lookup }) {
  const { id, record } = lookup;
  const latency = record && `First token in ${duration(record.first_token_ms)}`;
  return h(
    "article",
    { key: id },
    h("p.question", { dir: "auto" }, question),
    reasoning ? h("p.reasoning.dim", { dir: "auto" }, reasoning) : null,
    h("p.answer", { dir: "auto" }, answer),
    problem(failure),
    record &&
      h(
        "div.trace",
        null,
        h("a", { href: linkTo(id) }, `${latency} · ${counted(record.completion_tokens, "token")}`),
        record.cache && cacheReport(record.cache),
        waterfall(record),
      ),
  );
}

/** Makes a request id. `crypto.randomUUID` is missing on a remote page served without TLS. */
function newId() {
  const random = crypto.getRandomValues(new Uint32Array(2));
  return `chatcmpl-console-${[...random].map((part) => part.toString(16)).join("")}`;
}
