// The first screen, and the notices above it.
import { UNKNOWN, byId, duration, element, fill, moment, percent, plural, precise, rate, short, whole, write } from "./text.js";

const TONES = { running: "good", paused: "warn", stopped: "key", timed_out: "warn" };

const hasEnded = (status) => status.state === "stopped" || status.state === "timed_out";

export function showOverview(status) {
  const live = !status.stale && !hasEnded(status);
  const state = status.state.replace("_", " ");
  document.title = `${status.run_id} · ${status.progress == null || !live ? state : percent(status.progress)} · swarmpulse`;
  write("run-id", status.run_id);
  write("state", status.stale ? `${state} when last seen` : state);
  byId("state").className = `pill ${status.stale ? "" : TONES[status.state]}`;
  const age = duration(status.now - status.updated_at);
  write("freshness", hasEnded(status) && !status.active_peers ? "Final figures" : `${live ? "Live · u" : "U"}pdated ${age} ago`);

  showProgress(status, live);
  write("loss", precise(status.loss));
  write("loss-detail", status.eval_loss == null ? "" : `evaluation ${precise(status.eval_loss)}`);
  write("speed", rate(status.samples_per_second));
  write("speed-detail", status.tokens_per_second == null ? "" : `${short(status.tokens_per_second)} tokens per second`);
  write("active", whole(status.active_peers));
  write("active-detail", `${plural(status.peers_total, "contributor")} in all`);
  write("step", whole(status.step));
  const tokens = status.tokens_total == null ? "" : ` · ${short(status.tokens_total)}\u00a0tokens`;
  write("step-detail", `${status.totals_estimated ? "about " : ""}${short(status.samples_total)} samples${tokens}`);

  byId("join").hidden = hasEnded(status) || !status.join_line;
  write("join-line", status.join_line ?? "");
  write("join-note", status.invite_only ? "This run is invite-only. Ask the organiser for a line with an invitation." : "");
}

function showProgress(status, live) {
  write("percent", percent(status.progress));
  write("goal", goal(status));
  write("reason", status.reason ?? "");
  byId("bar").value = status.progress ?? 0;

  const eta = live ? status.eta_seconds : null;
  const range = status.eta_range?.map(duration).join(" to ");
  write("eta", eta == null ? UNKNOWN : duration(eta));
  write("eta-detail", eta == null ? "" : range ?? moment(status.now + eta));
  const left = status.deadline - status.now;
  write("deadline", status.deadline == null ? "none" : hasEnded(status) || left < 0 ? UNKNOWN : `in ${duration(left)}`);
  write("deadline-detail", status.deadline == null ? "" : moment(status.deadline));
  write("started", `${duration(status.now - status.started_at)} ago`);
  write("started-detail", moment(status.started_at));
}

function goal(status) {
  const goals = [
    [status.step, Math.min(status.max_steps ?? Infinity, status.stop_at_step ?? Infinity), whole, "steps"],
    [status.samples_total, status.max_samples ?? Infinity, short, "samples"],
    [status.tokens_total, status.max_tokens ?? Infinity, short, "tokens"],
  ].filter(([, target]) => target < Infinity);
  if (goals.length) {
    const [done, target, say, unit] = goals.reduce((one, other) => (other[0] / other[1] > one[0] / one[1] ? other : one));
    return `${say(done ?? 0)} of ${say(target)} ${unit}`;
  }
  if (status.deadline != null) return "of the time limit";
  return status.target_loss == null ? "no target is set" : `until the loss is ${status.target_loss}`;
}

export function showNotices(status, offline) {
  const notices = [];
  if (offline) {
    write("freshness", "Offline");
    const since = status ? ` What you see is from ${moment(status.updated_at)}.` : "";
    const ended = status && hasEnded(status);
    notices.push(ended ? ["key", "The run has ended and its coordinator has exited."] : ["bad", `The coordinator does not answer.${since} This page keeps trying.`]);
  } else {
    const why = status.coordinator_alive ? "The coordinator has stopped refreshing" : "No coordinator is running";
    if (status.stale) notices.push(["bad", `${why}, so these figures are stale. They are from ${moment(status.updated_at)}.`]);
    if (!status.complete) notices.push(["warn", "These figures are incomplete: part of the swarm could not be read, so peers may be missing."]);
    if (!status.stale && status.deadline != null && status.eta_seconds && status.now + status.eta_seconds > status.deadline + 5) {
      notices.push(["warn", "At this pace the deadline comes before the target."]);
    }
    if (!status.peers_total && !hasEnded(status)) {
      notices.push(["key", "Waiting for the first peer. Paste the join line below on a machine that should train, and it shows up here."]);
    }
  }
  document.body.classList.toggle("stale", Boolean(status && !hasEnded(status) && (offline || status.stale)));
  fill(byId("notices"), notices, ([tone, text]) => element("p", `notice ${tone}`, text));
}

export async function copyJoinLine() {
  getSelection().selectAllChildren(byId("join-line"));
  // The clipboard API exists only on HTTPS and on localhost.
  const modern = await navigator.clipboard?.writeText(byId("join-line").textContent).then(() => true, () => false);
  write("copy", modern || document.execCommand("copy") ? "Copied" : "Press Ctrl-C");
  setTimeout(() => write("copy", "Copy"), 2000);
}
