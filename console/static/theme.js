// The switch between the system's colours, light and dark.

import { h } from "./dom.js";
import { capitalized } from "./format.js";

const ITEM = "weirgate-theme";
const THEMES = ["system", "light", "dark"];
const root = document.documentElement;

root.dataset.theme = THEMES.find((theme) => theme === localStorage.getItem(ITEM)) ?? "system";

/** @param {{ target: HTMLSelectElement }} event */
function onchange({ target }) {
  root.dataset.theme = target.value;
  localStorage.setItem(ITEM, target.value);
}

export function themeSwitch() {
  return h("select", { "aria-label": "Theme", value: root.dataset.theme, onchange },
    THEMES.map((theme) => h("option", { value: theme }, `${capitalized(theme)} theme`)));
}
