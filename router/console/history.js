// The page's copy of the router's metrics history.

import { getActivity } from "./api.js";

const MAX_SAMPLES = 300;

/** Keeps the recent samples, and fetches only the new ones. */
export class History {
  samples = [];
  flows = [];
  #router = null;

  async refresh() {
    let activity = await getActivity(this.samples.at(-1)?.number ?? 0);
    if (activity.router !== this.#router && this.samples.length) {
      activity = await getActivity(0); // the router restarted, or another one answered
      this.samples = [];
    }
    this.#router = activity.router;
    this.samples = [...this.samples, ...activity.samples].slice(-MAX_SAMPLES);
    this.flows = activity.flows;
  }
}
