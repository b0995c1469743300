// Fetches the record of one request.

import { getRequest } from "./api.js";

/** Holds a request's record. Call `refresh` until it `isFinal`. */
export class Lookup {
  record = null;
  failure = null;

  constructor(id) {
    this.id = id;
  }

  get isFinal() {
    if (!this.record) return this.failure?.status === 404;
    const { state, attempts } = this.record;
    const isLive = state === "queued" || state === "running";
    return !isLive && attempts.every((attempt) => attempt.ended_ms !== null);
  }

  async refresh() {
    try {
      const record = await getRequest(this.id);
      if (!this.record || !this.isFinal) this.record = record; // replies can be out of order
      this.failure = null;
    } catch (error) {
      if (error.status === 404) this.record = null;
      this.failure = error;
    }
  }
}
