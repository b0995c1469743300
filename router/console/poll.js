// Repeats a task while the page is visible.

/** Runs `task`, never twice at once, until it returns false. Returns a function to run it now. */
export function poll(task, intervalMs) {
  let timer;
  let isRunning = false;
  let isWantedAgain = false;

  async function run() {
    clearTimeout(timer);
    isWantedAgain = isRunning;
    if (isRunning || document.hidden) return;
    isRunning = true;
    let shouldContinue = true;
    try {
      shouldContinue = (await task()) !== false;
    } finally {
      isRunning = false;
      if (isWantedAgain || shouldContinue) timer = setTimeout(run, isWantedAgain ? 0 : intervalMs);
    }
  }

  document.addEventListener("visibilitychange", run);
  run();
  return run;
}
