// Charts of throughput and latency over the last minutes. All charts share one cursor.

import { h, render } from "./dom.js";
import { count, duration, rate, timeOfDay } from "./format.js";

const MIN_SPAN = 30; // samples on the time axis; the axis grows with the history
const latency = (name) => [
  { field: `${name}_mean_ms`, label: "mean", format: duration },
  { field: `${name}_p99_ms`, label: "p99", format: duration },
];
const CHARTS = [
  {
    title: "Output",
    kind: "decode",
    lines: [{ field: "output_tokens_per_s", label: "tokens/s", format: rate }],
  },
  {
    title: "Requests",
    kind: "transfer",
    lines: [
      { field: "requests_per_s", label: "per s", format: rate },
      { field: "failures_per_s", label: "failed", format: rate, isAlarm: true },
    ],
  },
  {
    title: "Queue",
    kind: "queue",
    lines: [{ field: "queued", label: "waiting", format: count }],
  },
  { title: "First token", kind: "prefill", lines: latency("first_token") },
  { title: "Between tokens", kind: "decode", lines: latency("per_token") },
];

/** Draws the charts, and moves their cursor with the pointer or the arrow keys. */
export class Charts {
  #root;
  #samples = [];
  #cursor = null; // the number of the sample under the cursor

  constructor(root) {
    this.#root = root;
    root.tabIndex = 0;
    root.ariaDescription = "The left and right arrows move through time.";
    root.onkeydown = (event) => this.#onKey(event);
    root.onblur = () => this.#setCursor(null);
  }

  show(samples) {
    this.#samples = samples;
    const pointed = samples.find((sample) => sample.number === this.#cursor);
    render(
      this.#root,
      CHARTS.map((chart) => this.#chart(chart, pointed)),
    );
  }

  get #span() {
    return Math.max(this.#samples.length, MIN_SPAN) - 1;
  }

  get #newest() {
    return this.#samples.at(-1)?.number ?? 0;
  }

  #setCursor(number) {
    const oldest = this.#samples[0]?.number ?? 0;
    this.#cursor = number === null ? null : Math.min(Math.max(number, oldest), this.#newest);
    this.show(this.#samples);
  }

  #onKey(event) {
    const steps = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!steps) return;
    event.preventDefault();
    this.#setCursor((this.#cursor ?? this.#newest) + steps);
  }

  #onPointerMove(event) {
    const { right, width } = event.currentTarget.getBoundingClientRect();
    this.#setCursor(this.#newest - Math.round((this.#span * (right - event.clientX)) / width));
  }

  #chart({ title, kind, lines }, pointed) {
    const samples = this.#samples;
    const shown = pointed ?? samples.at(-1);
    const highest = Math.max(...lines.flatMap(({ field }) => samples.map((s) => s[field] ?? 0)), 0);
    const top = roundUp(highest);
    const x = (sample) => 100 - (100 * (this.#newest - sample.number)) / this.#span;
    const y = (value) => 100 - (100 * value) / top;
    const isQuiet = ({ field, isAlarm }) => isAlarm && !samples.some((sample) => sample[field]);
    const drawn = lines.filter((line) => !isQuiet(line));
    const rank = (line, index) => (line.isAlarm ? "alarm" : index ? "second" : "first");
    const readings = drawn.map((line, index) => {
      const value = h("b", null, line.format(shown?.[line.field]));
      return h("span", { class: rank(line, index) }, value, " ", line.label);
    });
    const paths = drawn.map((line, index) => {
      const runs = runsOf(samples, (s) => s[line.field] !== null && [x(s), y(s[line.field])]);
      return h(
        "g",
        { class: rank(line, index) },
        !index && h("path.area", { d: runs.map(area).join("") }),
        h("path.line", { d: runs.map(stroke).join("") }),
      );
    });
    const when = pointed ? timeOfDay(pointed.time_s) : highest > 0 && `0 – ${lines[0].format(top)}`;
    return h(
      "figure.chart.panel",
      { class: kind },
      h("figcaption", null, h("h2", null, title), h("span.dim", null, when)),
      h("p.readings", null, readings),
      h(
        "svg",
        {
          viewBox: "0 0 100 100",
          preserveAspectRatio: "none",
          "aria-hidden": "true",
          onpointermove: (event) => this.#onPointerMove(event),
          onpointerleave: () => this.#setCursor(null),
        },
        h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
        paths,
        pointed && h("path.cursor", { d: `M${x(pointed)} 0V100` }),
      ),
      h("p.axis", null, h("span", null, this.#startLabel()), h("span", null, "now")),
    );
  }

  #startLabel() {
    const samples = this.#samples;
    if (samples.length < 2) return "";
    const spanS = (this.#span * (samples.at(-1).time_s - samples[0].time_s)) / (samples.length - 1);
    return `${Math.max(Math.round(spanS / 60), 1)} min ago`;
  }
}

/** Returns the lowest round number that is at least `value`, so that the scale seldom changes. */
function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value || 1));
  return power * [1, 1.5, 2, 3, 4, 6, 8, 10].find((step) => step * power >= value);
}

/** Splits the points into unbroken runs. A time with no requests is a gap, not a latency of 0. */
function runsOf(samples, pointOf) {
  const runs = [[]];
  for (const point of samples.map(pointOf)) {
    if (point) runs.at(-1).push(point.map((coordinate) => coordinate.toFixed(2)));
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

const stroke = (run) => `M${run[0]}L${run.join(" ")}`;
const area = (run) => `${stroke(run)}V100H${run[0][0]}Z`;
