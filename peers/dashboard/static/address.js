// What the visitor has chosen to see. All of it stands in the page's address, so that a link shows the same.

const count = (text) => (/^\d{1,6}$/.test(text) ? Number(text) : undefined);
const number = (text) => (text && Math.abs(text) < 1e18 ? Number(text) : undefined);
const words = (text) => [...text].slice(0, 64).join("");
const oneOf = (...choices) => (text) => choices.find((each) => each === text);

const PARTS = {
  run: [0, count],
  peer: ["", words],
  q: ["", words],
  only: ["all", oneOf("active", "flagged", "banned")],
  page: [0, count],
  axis: ["time", oneOf("step")],
  last: ["", (text) => (count(text) ? text : undefined)],
  from: [null, number],
  to: [null, number],
  kind: ["", oneOf(...[...document.querySelectorAll("#kind option")].map((option) => option.value))],
  find: ["", words],
  older: [0, count],
};

export function readAddress() {
  const given = new URLSearchParams(location.search);
  const view = Object.fromEntries(
    Object.entries(PARTS).map(([name, [usual, parse]]) => [name, (given.has(name) ? parse(given.get(name)) : undefined) ?? usual]),
  );
  return view.from != null && view.from < view.to ? view : { ...view, from: null, to: null };
}

export function addressOf(view) {
  const unusual = Object.keys(PARTS).filter((name) => view[name] !== PARTS[name][0]);
  return unusual.length ? `?${new URLSearchParams(unusual.map((name) => [name, view[name]]))}` : "./";
}
