// The buttons and fields. They show the view, and ask for another.
import { addressOf } from "./address.js";
import { byId, element } from "./dom.js";

const UNZOOMED = { from: null, to: null };
const CHOICES = {
  runs: [(view) => view.run, (run) => ({ run: Number(run), peer: "", page: 0, older: 0 })],
  only: [(view) => view.only, (only) => ({ only, page: 0 })],
  axis: [(view) => view.axis, (axis) => ({ axis, ...UNZOOMED })],
  range: [(view) => (view.from == null ? view.last : null), (last) => ({ last, ...UNZOOMED })],
};
const FIELDS = { search: ["q", "page"], find: ["find", "older"], kind: ["kind", "older"] };
const PAGERS = { previous: ["page", -1], next: ["page", 1], newer: ["older", -1], older: ["older", 1] };

// `change` takes the parts of the view that change, or a function from the view to them.
export function wireControls(change) {
  for (const [id, [, changes]] of Object.entries(CHOICES)) {
    byId(id).addEventListener("click", ({ target }) => target.closest("button") && change(changes(target.closest("button").value)));
  }
  for (const [id, [part, page]] of Object.entries(FIELDS)) {
    byId(id).addEventListener("input", ({ target }) => change({ [part]: target.value, [page]: 0 }));
  }
  for (const [id, [part, pages]] of Object.entries(PAGERS)) {
    byId(id).addEventListener("click", () => byId(id).ariaDisabled !== "true" && change((view) => ({ [part]: Math.max(0, view[part] + pages) })));
  }
}

export function showRuns(runs) {
  const buttons = runs.map((run, value) => Object.assign(element("button", `run-${value}`, run.name), { type: "button", value }));
  byId("runs").replaceChildren(...buttons);
  byId("runs").hidden = runs.length < 2;
}

// Without a server none of them could do anything.
export function showControls(view, offline) {
  for (const [id, [chosen]] of Object.entries(CHOICES)) {
    for (const button of byId(id).children) button.ariaPressed = button.value === String(chosen(view));
  }
  for (const [id, [part]] of Object.entries(FIELDS)) {
    if (byId(id).value !== view[part]) byId(id).value = view[part];
  }
  for (const control of document.querySelectorAll(":is(.controls, .pager, #runs) :is(button, input, select)")) control.disabled = offline;
  document.body.classList.toggle("offline", offline);
  document.body.classList.toggle("of-peer", Boolean(view.peer));
  byId("back").href = addressOf({ ...view, peer: "", older: 0 });
}
