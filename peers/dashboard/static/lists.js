// The leaderboard, the timeline and the rejected records.
import { addressOf } from "./address.js";
import { byId, element, fill, pill, showPager, write } from "./dom.js";
import { UNKNOWN, credit, duration, general, instant, nameOf, percent, rate, share, whole } from "./text.js";

export const PEERS_ON_A_PAGE = 15;
export const EVENTS_ON_A_PAGE = 12;
const METRICS_IN_A_ROW = 4;
const STATE_TONES = { training: "good", syncing: "key", paused: "warn", lost: "bad" };
const EVENT_TONES = { decision: "key", revision: "key", joined: "good", lost: "bad", failed: "bad", flagged: "warn", stalled: "bad", alert: "warn" };
const REASONS = {
  unsigned: "not in our format",
  bad_signature: "altered, or signed by another key",
  misplaced: "stored under the wrong key",
  other_run: "from another run of this name",
  not_invited: "from a peer without an invitation",
  expired: "too old",
  endless: "expires too far ahead",
  oversized: "too large",
  full: "found no room",
  non_finite: "holds NaN or infinity",
  invalid: "a wrong type or range",
  unknown_version: "from a newer swarmpulse",
  update_failed_checks: "from a peer that is left out of steps",
  update_outsized: "far larger than the others'",
  update_zeros: "all zero",
  update_copied: "repeats an earlier one",
  update_undealt: "not on data that was dealt to its peer",
  update_newcomer: "its peer was new, and had its half of the step",
};

export function linkTo(peer, view) {
  const link = element("a", "inner", element("bdi", "", nameOf(peer)));
  link.href = addressOf({ ...view, peer: peer.id, older: 0 });
  return link;
}

// Stale figures cannot say what a peer is doing now.
export function statePill(peer, stale) {
  if (peer.banned) return pill("banned", "bad");
  return stale && peer.state !== "left" ? pill(`was ${peer.state}`) : pill(peer.state, STATE_TONES[peer.state]);
}

export function showPeers(status, view) {
  const { peers } = status;
  const largest = Math.max(1, ...peers.map((peer) => peer.credit));
  fill(byId("peers").tBodies[0], peers, (peer) => peerRow(peer, largest, status, view), (peer) => peer.id);
  byId("peers").hidden = !peers.length;
  byId("peers").classList.toggle("plain", !peers.some((peer) => peer.user_metrics));
  byId("no-peers").hidden = peers.length > 0;
  const nobody = status.banned ? "Only banned peers have taken part. Banned lists them." : "Nobody has reported. Contributors stay listed here after they leave.";
  write("no-peers", view.q || view.only !== "all" ? "No peer matches." : nobody);
  showPager("pager", view.page * PEERS_ON_A_PAGE, peers.length, status.peers_matching);
}

function peerRow(peer, largest, status, view) {
  const link = linkTo(peer, view);
  link.classList.add("name");
  const bar = Object.assign(element("progress", ""), { max: largest, value: peer.credit, ariaHidden: true });
  const flags = peer.flags.map((flag) => pill(flag.replaceAll("_", " "), "warn"));
  const reason = peer.pause_reason ?? peer.failure;
  const metrics = Object.entries(peer.user_metrics ?? {}).map(([name, value]) => `${name}\u00a0${general(value)}`);
  const more = metrics.length > METRICS_IN_A_ROW ? [`and ${metrics.length - METRICS_IN_A_ROW} more`] : [];
  const isWorking = peer.state === "training" && !peer.banned && !status.stale;
  const busy = isWorking && peer.computing_share != null && element("span", "quiet below", `computes ${percent(peer.computing_share)}`);
  return element(
    "tr",
    "",
    element("td", "rank number quiet", whole(peer.rank)),
    element("td", "who", link, peer.machines > 1 && element("span", "quiet below", `${whole(peer.machines)} machines`)),
    element("td", "samples number", peer.banned ? UNKNOWN : whole(peer.credit)),
    element("td", "share quiet", bar, peer.banned ? UNKNOWN : share(peer.credit / credit(status) || 0)),
    element("td", "condition", statePill(peer, status.stale), ...flags, reason && element("bdi", "quiet below", reason)),
    element("td", "device quiet", element("bdi", "", peer.device ?? UNKNOWN)),
    element("td", "metrics quiet", [...metrics.slice(0, METRICS_IN_A_ROW), ...more].join(" · ")),
    element("td", "rate number", isWorking ? rate(peer.samples_per_second) : UNKNOWN, busy),
    element("td", "heard number quiet", peer.last_report_at == null ? UNKNOWN : `${duration(status.now - peer.last_report_at)} ago`),
  );
}

export function showEvents({ events, matching }, view) {
  fill(byId("events"), events.length ? events : [null], (event) => {
    if (!event) return element("li", "quiet", "No event matches.");
    const text = element("span", "text", event.text, event.signer && element("span", "quiet", `signed by …${event.signer.slice(-8)}`));
    return element("li", "", element("time", "quiet", instant(event.time)), pill(event.kind, EVENT_TONES[event.kind]), text);
  });
  showPager("events-pager", view.older * EVENTS_ON_A_PAGE, events.length, matching);
}

export function showRejected(rejected) {
  const counts = Object.entries(rejected).sort((one, other) => other[1] - one[1]);
  fill(byId("rejected"), counts.length ? counts : [null], (entry) => {
    if (!entry) return element("li", "quiet", "None has been rejected.");
    const [reason, count] = entry;
    const text = element("span", "text", reason.replaceAll("_", " "), element("span", "quiet", REASONS[reason] ?? ""));
    return element("li", "", text, element("strong", "", whole(count)));
  }, (entry) => entry?.[0]);
}
