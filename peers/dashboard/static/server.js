// Asking the server, again and again.

const TIMEOUT = 10000;
const CLOSING_TIMEOUT = 40000;
const RETRY_PERIOD = 10000;

// With `mayLack`, what the server does not know is null.
export async function ask(route, parameters = {}, { timeout = TIMEOUT, mayLack = false, signal } = {}) {
  const given = Object.entries(parameters).filter(([, value]) => value != null && value !== "");
  const response = await fetch(`api/${route}?${new URLSearchParams(given)}`, { signal: AbortSignal.any([AbortSignal.timeout(timeout), ...(signal ? [signal] : [])]) });
  if (mayLack && [400, 404].includes(response.status)) return null;
  if (!response.ok) throw new Error(`${route}: ${response.status}`);
  return response.json();
}

// Returns a function that refreshes now. An answer that a later question has overtaken is dropped.
export function poll(period, question, onAnswer, onFailure = () => {}) {
  let timer, latest = 0;
  async function refresh() {
    clearTimeout(timer);
    const number = ++latest;
    const answer = await question().catch(() => null);
    if (number !== latest) return;
    if (!document.hidden) timer = setTimeout(refresh, period);
    if (answer) onAnswer(answer);
    else onFailure();
  }
  document.addEventListener("visibilitychange", refresh);
  return refresh;
}

// Calls back when a coordinator's dashboard is about to close, while there is time to fetch the last figures, or has died.
// A browser has six connections for all its tabs, so only the tab with the latest claim waits, and it tells the others.
export function watchForClosing(onClosing) {
  const tabs = new BroadcastChannel(location.pathname);
  let own = null;

  async function wait(turn) {
    const answer = await ask("closing", {}, { timeout: CLOSING_TIMEOUT, signal: turn.stop.signal }).catch(() => null);
    if (turn !== own) return;
    if (answer?.dashboard === "open") return void wait(turn);
    tabs.postMessage({ closing: true });
    onClosing();
    setTimeout(() => turn === own && wait(turn), RETRY_PERIOD);
  }

  function takeOver() {
    own?.stop.abort();
    own = { claim: Date.now() + Math.random(), stop: new AbortController() };
    tabs.postMessage({ claim: own.claim });
    wait(own);
  }

  tabs.onmessage = ({ data }) => {
    if (data.closing) onClosing();
    else if (data.vacant) takeOver();
    else if (own && data.claim > own.claim) {
      own.stop.abort();
      own = null;
    }
  };
  addEventListener("pagehide", () => own && tabs.postMessage({ vacant: true }));
  takeOver();
}
