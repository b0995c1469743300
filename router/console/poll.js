// Repeats a task for as long as the page can be seen.

/** One run at a time, until `task` gives false. Returns a function that asks for a run now. */
export function poll(task, intervalMs) {
  let timer;
  let isRunning = false;
  let isWantedAgain = false;

  async function run() {
    clearTimeout(timer);
    isWantedAgain = isRunning;
    if (isRunning || document.hidden) return;
    isRunning = true;
    let goesOn = true;
    try {
      goesOn = (await task()) !== false;
    } finally {
      isRunning = false;
      if (isWantedAgain || goesOn) timer = setTimeout(run, isWantedAgain ? 0 : intervalMs);
    }
  }

  document.addEventListener("visibilitychange", run);
  run();
  return run;
}
