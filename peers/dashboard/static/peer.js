// One peer's own page.
import { byId, element, fill, fillFacts, pill, write } from "./dom.js";
import { linkTo, statePill } from "./lists.js";
import { UNKNOWN, bytes, credit, duration, general, nameOf, percent, precise, rate, share, whole } from "./text.js";

const ACTIVITIES = { computing: "Computing", waiting: "Waiting for the swarm", transferring: "Transferring", resting: "Resting" };
const CONNECTIONS = { direct: "direct: others can dial it", relayed: "through a relay", client: "a client: it only dials out" };

const given = (value, say) => (value == null ? null : say(value));

export function showPeer(peer, status, view) {
  byId("peer-known").hidden = !peer;
  write("peer-name", peer ? nameOf(peer) : "No peer of this run has that ID.");
  fill(byId("peer-state"), peer ? [peer] : [], () => statePill(peer, status.stale), () => "state");
  if (!peer) return;
  document.title = `${nameOf(peer)} · ${document.title}`;
  write("peer-id", peer.id);
  write("peer-rank", whole(peer.rank));
  write("peer-rank-detail", peer.rank ? `of ${whole(peer.contributors)}` : "");
  write("peer-share", peer.share == null ? UNKNOWN : share(peer.share));
  write("peer-share-detail", peer.machines.length > 1 ? `of ${peer.machines.length} machines together` : "");
  write("peer-samples", peer.banned ? UNKNOWN : whole(credit(peer)));
  // A report can be older than the last step, so it may tell of fewer samples than are in the model.
  const reported = peer.samples_total >= peer.samples_accepted ? `, of ${whole(peer.samples_total)} reported` : "";
  write("peer-samples-detail", peer.samples_accepted == null ? "" : `in the model${reported}`);
  write("peer-counted", status.stale && !peer.banned ? "Unknown" : peer.counted ? "Yes" : "No");
  write("peer-verdict", (status.stale && !peer.banned ? "When last seen: " : "") + peer.verdict);

  const flagNotice = ({ flag, text, effect }) => element("p", "notice warn", pill(flag.replaceAll("_", " "), "warn"), ` ${text} Effect: ${effect}`);
  fill(byId("peer-flags"), peer.flags_in_words, flagNotice, ({ flag }) => flag);
  showTime(peer);
  fillFacts(byId("peer-facts"), [
    ["Device", peer.device],
    ["Step", given(peer.step, whole)],
    ["Loss", given(peer.loss, precise)],
    ["Samples per second", given(peer.samples_per_second, rate)],
    ["Sent", given(peer.bytes_sent, bytes)],
    ["Received", given(peer.bytes_received, bytes)],
    ["Main memory", given(peer.memory_bytes, bytes)],
    ["GPU memory", given(peer.gpu_memory_bytes, bytes)],
    ["GPU temperature", given(peer.gpu_temperature, (degrees) => `${whole(degrees)} °C`)],
    ["Connection", CONNECTIONS[peer.connection]],
    ["Version", peer.version],
    ["Invited as", peer.invited_as],
    ["Last report", given(peer.last_report_at, (time) => `${duration(status.now - time)} ago`)],
  ]);
  fillFacts(byId("peer-metrics"), Object.entries(peer.user_metrics ?? {}).map(([name, value]) => [name, general(value)]));
  const others = peer.machines.filter((each) => each.id !== peer.id);
  byId("peer-machines").parentElement.hidden = !others.length;
  fill(byId("peer-machines"), others, (other) => linkTo(other, view), (other) => other.id);
}

function showTime(peer) {
  const shares = Object.entries(ACTIVITIES).map(([activity, title]) => [title, peer[`${activity}_share`]]);
  const row = ([title, part]) => {
    if (!title) return element("li", "quiet", "It has not reported that.");
    const bar = Object.assign(element("progress", ""), { max: 1, value: part, ariaHidden: true });
    return element("li", "", element("span", "", title), bar, element("strong", "number", percent(part)));
  };
  fill(byId("peer-time"), peer.computing_share == null ? [[]] : shares, row, ([title]) => title);
}
