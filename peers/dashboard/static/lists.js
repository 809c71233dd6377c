// The leaderboard, the timeline and the rejected records.
import { UNKNOWN, byId, duration, element, fill, moment, percent, rate, whole, write } from "./text.js";

const STATE_TONES = { training: "good", syncing: "key", paused: "warn", lost: "bad" };
const EVENT_TONES = { decision: "key", revision: "key", joined: "good", lost: "bad", flagged: "warn", stalled: "bad" };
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
};

const pill = (text, tone = "") => element("span", `pill ${tone}`, text);

export function showPeers(status, query) {
  const { peers, peers_matching: matching } = status;
  const rows = peers.map((peer) => ({
    ...peer,
    share: status.samples_total ? peer.samples_total / status.samples_total : 0,
    heard: peer.last_report_at == null ? UNKNOWN : `${duration(status.now - peer.last_report_at)} ago`,
  }));
  const largest = Math.max(...rows.map((row) => row.share)) || 1;
  fill(byId("peers").tBodies[0], rows, (row) => peerRow(row, largest));
  byId("peers").hidden = !peers.length;
  byId("no-peers").hidden = peers.length > 0;
  write("no-peers", status.peers_total ? "No peer matches." : "Nobody has reported yet. Contributors stay listed here after they leave.");
  byId("pager").hidden = matching <= query.limit;
  write("page", `${whole(query.offset + 1)} to ${whole(query.offset + peers.length)} of ${whole(matching)}`);
  byId("previous").ariaDisabled = query.offset === 0;
  byId("next").ariaDisabled = query.offset + query.limit >= matching;
}

function peerRow(peer, largest) {
  const name = element("td", "name", element("bdi", "", peer.name || `…${peer.id.slice(-8)}`));
  name.title = [peer.name, peer.id, peer.invited_as && `invited as ${peer.invited_as}`].filter(Boolean).join("\n");
  const bar = Object.assign(element("progress", ""), { max: largest, value: peer.share, ariaHidden: true });
  const state = pill(peer.state, STATE_TONES[peer.state]);
  state.title = peer.pause_reason ?? peer.ending ?? "";
  return element(
    "tr",
    "",
    element("td", "rank number quiet", whole(peer.rank)),
    name,
    element("td", "number", whole(peer.samples_total)),
    element("td", "share quiet", bar, percent(peer.share)),
    element("td", "condition", state, ...peer.flags.map((flag) => pill(flag.replaceAll("_", " "), "warn"))),
    element("td", "device quiet", element("bdi", "", peer.device ?? UNKNOWN)),
    element("td", "rate number", rate(peer.samples_per_second)),
    element("td", "heard number quiet", peer.heard),
  );
}

export function showEvents(events) {
  fill(byId("events"), events, (event) => {
    const text = element("span", "text", event.text);
    text.title = event.signer ? `signed by ${event.signer}` : "";
    return element("li", "", element("time", "quiet", moment(event.time)), pill(event.kind, EVENT_TONES[event.kind]), text);
  });
}

export function showRejected(rejected) {
  const counts = Object.entries(rejected).sort((one, other) => other[1] - one[1]);
  fill(byId("rejected"), counts.length ? counts : [null], (entry) => {
    if (!entry) return element("li", "quiet", "None. Every record was genuine and well formed.");
    const [reason, count] = entry;
    const text = element("span", "text", reason.replaceAll("_", " "), element("span", "quiet", REASONS[reason] ?? ""));
    return element("li", "", text, element("strong", "", whole(count)));
  });
}
