// The only ways in which text gets into the page: never as HTML, and without disturbing a selection or the focus.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export const pill = (text, tone = "") => element("span", `pill ${tone}`, text);

export function write(id, text) {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

// Shows one child for each item. A child whose `key` has been there before is changed in place.
export function fill(parent, items, build, key = JSON.stringify) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = items.map((item) => {
    const made = build(item);
    made.dataset.key = key(item);
    const kept = old.get(made.dataset.key);
    old.delete(made.dataset.key);
    return kept ? patch(kept, made) : made;
  });
  const isSameSet = !old.size && children.every((child) => child.parentNode);
  if (isSameSet && isSelected(parent)) return; // moving a child would end the selection
  const focused = document.activeElement;
  for (const child of old.values()) child.remove();
  children.forEach((child, place) => {
    if (parent.children[place] !== child) parent.insertBefore(child, parent.children[place] ?? null);
  });
  if (focused !== document.activeElement && focused.isConnected) focused.focus({ preventScroll: true });
}

function patch(old, made) {
  if (old.nodeName !== made.nodeName) {
    old.replaceWith(made);
    return made;
  }
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== made.data && !isSelected(old)) old.data = made.data;
    return old;
  }
  for (const { name } of [...old.attributes]) if (!made.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of made.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const wanted = [...made.childNodes];
  for (const surplus of [...old.childNodes].slice(wanted.length)) surplus.remove();
  wanted.forEach((child, place) => (old.childNodes[place] ? patch(old.childNodes[place], child) : old.append(child)));
  return old;
}

// Pairs of a term and its text, as the children of a <dl>.
export function fillFacts(list, facts) {
  const known = facts.filter(([, text]) => text != null);
  fill(list, known, ([term, text]) => element("div", "", element("dt", "", term), element("dd", "", element("bdi", "", text))), ([term]) => term);
}

export function showPager(id, offset, shown, total) {
  const [range, buttons] = byId(id).children;
  byId(id).hidden = !offset && shown >= total;
  write(range.id, `${(offset + 1).toLocaleString("en")} to ${(offset + shown).toLocaleString("en")} of ${total.toLocaleString("en")}`);
  buttons.firstElementChild.ariaDisabled = offset === 0;
  buttons.lastElementChild.ariaDisabled = offset + shown >= total;
}
