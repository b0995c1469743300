// The page's copy of the router's samples. Only new ones are fetched.

import { getActivity } from "./api.js";

const KEPT = 300;

export class History {
  samples = [];
  flows = [];
  #router = null;

  async refresh() {
    let activity = await getActivity(this.samples.at(-1)?.number ?? 0);
    if (activity.router !== this.#router && this.samples.length) {
      activity = await getActivity(0); // it restarted, or a load balancer chose another
      this.samples = [];
    }
    this.#router = activity.router;
    this.samples = [...this.samples, ...activity.samples].slice(-KEPT);
    this.flows = activity.flows;
  }
}
