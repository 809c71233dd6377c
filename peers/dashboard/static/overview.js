// The first screen, and the notices above it.
import { byId, element, fill, fillFacts, write } from "./dom.js";
import { UNKNOWN, credit, duration, moment, percent, plural, precise, rate, short, whole } from "./text.js";

const TONES = { running: "good", paused: "warn", stopped: "key", timed_out: "warn" };

const NOTABLE_LOSS = 0.05;

export const hasEnded = (status) => status.state === "stopped" || status.state === "timed_out";
const tokenCredit = (status) => (status.samples_accepted == null ? status.tokens_total : status.tokens_accepted);

export function showOverview(status) {
  const live = !status.stale && !hasEnded(status);
  const state = status.state.replace("_", " ");
  const headline = status.stale ? "stale" : status.state === "running" && status.progress != null ? percent(status.progress) : state;
  document.title = `${status.run_id} · ${headline} · swarmpulse`;
  document.body.classList.toggle("stale", status.stale);
  write("run-id", status.run_id);
  write("state", status.stale ? `stale: ${state} when last seen` : state);
  byId("state").className = `pill ${status.stale ? "bad" : TONES[status.state]}`;
  const age = duration(status.now - status.updated_at);
  write("freshness", hasEnded(status) && !status.active_peers ? "Final figures" : `${live ? "Live · u" : "U"}pdated ${age} ago`);
  write("bottleneck", live ? (status.bottleneck ?? "") : "");

  showProgress(status, live);
  write("loss", precise(status.loss));
  const perplexity = status.held_out && status.eval_perplexity ? ` · perplexity\u00a0${rate(status.eval_perplexity)}` : "";
  write("loss-detail", status.eval_loss == null ? "" : `evaluation ${precise(status.eval_loss)}${perplexity}`);
  write("speed", rate(status.stale ? null : status.samples_per_second));
  write("speed-detail", status.stale || status.tokens_per_second == null ? "" : `${short(status.tokens_per_second)} tokens per second`);
  write("active", whole(status.stale ? null : status.active_peers));
  write("active-detail", `${plural(status.peers_total, "contributor")} in all${status.banned ? ` · ${whole(status.banned)} banned` : ""}`);
  write("step", whole(status.step));
  const tokens = tokenCredit(status) == null ? "" : ` · ${short(tokenCredit(status))}\u00a0tokens`;
  const passes = status.passes ? ` · ${status.passes.toFixed(2)}\u00a0passes` : "";
  const pending = status.samples_pending ? ` · ${short(status.samples_pending)}\u00a0pending` : "";
  write("step-detail", `${status.totals_estimated ? "about " : ""}${short(credit(status))} samples${tokens}${passes}${pending}`);

  const { task } = status;
  fillFacts(byId("task"), [["Model", task.model], ["Data", task.data], ["Learning rate", task.learning_rate], ["A step", task.step]]);
  write("task-note", task.note?.replaceAll("`", "") ?? "");

  byId("join").hidden = hasEnded(status) || !(status.join_line || status.has_key);
  byId("join-line").hidden = byId("copy").hidden = status.has_key;
  write("join-line", status.join_line ?? "");
  write("join-note", joinNote(status));
}

function joinNote(status) {
  if (status.invite_only) return "This run is invite-only. Ask the organiser for a line with an invitation.";
  if (!status.has_key) return "";
  return "Ask the organiser for the join line. It holds the run's key, so it is not shown here. The coordinator prints it, and keeps it in its state folder as join_line.";
}

function showProgress(status, live) {
  write("percent", percent(status.progress));
  write("goal", goal(status));
  write("reason", status.reason ?? "");
  byId("bar").value = status.progress ?? 0;

  const eta = live ? status.eta_seconds : null;
  const unbroken = (seconds) => duration(seconds).replace(" ", "\u00a0");
  const range = status.eta_range?.map(unbroken).join(" to ");
  write("eta", eta == null ? UNKNOWN : duration(eta));
  write("eta-detail", eta == null ? "" : range ?? moment(status.now + eta));
  const left = status.deadline - status.now;
  write("deadline", status.deadline == null ? "none" : left < 0 ? "passed" : hasEnded(status) ? "not reached" : `in ${duration(left)}`);
  write("deadline-detail", status.deadline == null ? "" : moment(status.deadline));
  write("started", `${duration(status.now - status.started_at)} ago`);
  write("started-detail", moment(status.started_at));
}

function goal(status) {
  const goals = [
    [status.step, Math.min(status.max_steps ?? Infinity, status.stop_at_step ?? Infinity), whole, "steps"],
    [status.passes, status.epochs ?? Infinity, (value) => `${Number(value.toFixed(2))}`, "epochs"],
    [credit(status), status.max_samples ?? Infinity, short, "samples"],
    [tokenCredit(status), status.max_tokens ?? Infinity, short, "tokens"],
  ].filter(([, target]) => target < Infinity);
  if (goals.length) {
    const [done, target, say, unit] = goals.reduce((one, other) => (other[0] / other[1] > one[0] / one[1] ? other : one));
    return `${say(done ?? 0)} of ${say(target)} ${unit}`;
  }
  if (status.deadline != null) return "of the time limit";
  if (status.target_loss != null) return `until the loss is ${status.target_loss}`;
  if (status.target_eval_loss != null) return `until the evaluation loss is ${status.target_eval_loss}`;
  return status.patience == null ? "no target is set" : "until evaluations stop improving";
}

export function showNotices(status, offline) {
  const notices = [];
  if (offline && status && hasEnded(status)) {
    notices.push(["key", "The run has ended and its coordinator has exited. To search and zoom, run swarmpulse dashboard on its state folder."]);
  } else if (offline) {
    const since = status ? ` What you see is from ${moment(status.updated_at)}.` : "";
    notices.push(["bad", `The coordinator does not answer.${since} This page keeps trying.`]);
  } else if (status.stale) {
    const why = status.coordinator_alive ? "The coordinator has stopped refreshing" : "No coordinator is running";
    notices.push(["bad", `${why}, so these figures are stale. They are from ${moment(status.updated_at)}.`]);
  } else {
    notices.push(...status.alerts.map((name) => ["warn", `Alert: ${name}.`]));
    notices.push(...status.warnings.map((text) => ["warn", text]));
    const dropped = Object.values(status.samples_dropped).reduce((sum, count) => sum + count, 0);
    if (dropped > NOTABLE_LOSS * status.samples_total) notices.push(["warn", `Dropped samples: ${status.dropped_in_words}.`]);
    if (status.duplicate_coordinator && status.coordinator_alive) {
      notices.push(["bad", "Two coordinators run with this run's key, so these figures may be wrong. End one of them."]);
    }
    if (status.deadline != null && status.eta_seconds && status.now + status.eta_seconds > status.deadline + 5) {
      notices.push(["warn", "At this pace the deadline comes before the target."]);
    }
    if (!status.peers_total && !hasEnded(status)) notices.push(["key", withoutPeers(status)]);
  }
  if (status && !status.complete) notices.push(["warn", "These figures are incomplete: part of the swarm could not be read, so peers may be missing."]);
  fill(byId("notices"), notices, ([tone, text]) => element("p", `notice ${tone}`, text));
}

function withoutPeers(status) {
  if (status.banned) return `${plural(status.banned, "peer")} ${status.banned === 1 ? "is" : "are"} banned, and no other has reported.`;
  if (status.state === "paused") return "No peer has joined, and the run is paused. One that joins now waits for the resume.";
  if (status.invite_only) return "Waiting for the first peer. It needs a join line from swarmpulse invite.";
  return "Waiting for the first peer. Paste the join line on a machine that should train, and it shows up here.";
}

export async function copyJoinLine() {
  getSelection().selectAllChildren(byId("join-line"));
  // The clipboard API exists only on HTTPS and on localhost.
  const modern = await navigator.clipboard?.writeText(byId("join-line").textContent).then(() => true, () => false);
  write("copy", modern || document.execCommand("copy") ? "Copied" : "Press Ctrl-C");
  setTimeout(() => write("copy", "Copy"), 2000);
}
