// Builds the console's views, and refreshes them every second.

import { ApiError, adminKey, apiKey, getCluster } from "./api.js";
import { Charts } from "./charts.js";
import { Chat } from "./chat.js";
import { Detail } from "./detail.js";
import { render } from "./dom.js";
import { Drain } from "./drain.js";
import { History } from "./history.js";
import { poll } from "./poll.js";
import { Pools } from "./pools.js";
import { Requests } from "./requests.js";
import { gate, outage, status } from "./status.js";
import { offerThemes } from "./theme.js";

const INTERVAL_MS = 1000;

const part = (id) => document.getElementById(id);
const history = new History();
const charts = new Charts(part("charts"));
const pools = new Pools(part("pools"), new Drain(part("drain"), () => refreshNow()));
const detail = new Detail(part("detail"));
const requests = new Requests(part("requests"), () => refreshNow());
const chat = new Chat(part("chat"));
let last = null; // the latest reply of /cluster, and when it arrived

async function refresh() {
  try {
    const cluster = await getCluster(); // before the others, so a wrong key is sent only once
    await Promise.all([history.refresh(), requests.refresh(), detail.refresh(), chat.refresh()]);
    last = { cluster, seenS: Date.now() / 1000 };
    showPage(null);
    charts.show(history.samples);
    pools.show(cluster, history.flows);
  } catch (error) {
    if (!(error instanceof ApiError)) throw error;
    showPage(error);
    return error.status !== 401; // stop polling until the user enters a key
  }
}

function showPage(error) {
  const isDenied = [401, 403].includes(error?.status);
  if (isDenied) last = null;
  const hadGate = !part("gate").hidden;
  part("board").hidden = !last;
  part("board").classList.toggle("stale", Boolean(error));
  part("gate").hidden = Boolean(last);
  part("sign-out").hidden = !last || !(adminKey.value || apiKey.value);
  render(part("gate"), !last && gate(error, refreshNow));
  render(part("outage"), last && error && outage(error, last.seenS));
  const cluster = last && { ...last.cluster, ...(error && { state: "offline" }) };
  render(part("status"), cluster && status(cluster));
  document.title = cluster ? `${cluster.state} · ${cluster.model} · Baton` : "Baton";
  if (!hadGate) part("gate").querySelector("input")?.focus();
}

part("sign-out").onclick = () => {
  adminKey.value = apiKey.value = null;
  location.reload();
};
offerThemes(part("theme"));
const refreshNow = poll(refresh, INTERVAL_MS);
