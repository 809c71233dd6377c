// Light or dark: as the visitor has chosen, or else as their system is.
import { byId, write } from "./dom.js";

// A browser that blocks storage throws, and then the choice lasts for this visit only.
function remembered(theme) {
  try {
    if (theme) localStorage.setItem("swarmpulse-theme", theme);
    return localStorage.getItem("swarmpulse-theme");
  } catch {
    return theme;
  }
}

export function followTheme(onChange) {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  function set(theme) {
    document.documentElement.dataset.theme = theme;
    write("theme", theme === "dark" ? "Light" : "Dark");
    onChange();
  }
  const follow = () => set(remembered() ?? (prefersDark.matches ? "dark" : "light"));
  prefersDark.addEventListener("change", follow);
  byId("theme").addEventListener("click", () => set(remembered(document.documentElement.dataset.theme === "dark" ? "light" : "dark")));
  follow();
}
