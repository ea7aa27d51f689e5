// Asks the daemon every two seconds for the overview, or with ?id= for what a search finds.

import { badge } from "./dom.js";
import { overview } from "./overview.js";
import { patch } from "./patch.js";
import { results } from "./search.js";
import { askForToken, authorization } from "./token.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;

const [main, fault, verdict] = ["main", "#fault", "#verdict"].map((name) => document.querySelector(name));
const query = new URLSearchParams(location.search);
const [path, view] = query.has("id") ? [`search.json?${query}`, results] : ["overview.json", overview];

function show({ title = "", badges = [], cards, trouble = "" }) {
  document.title = title ? `${title} · txcoord` : "txcoord";
  patch(verdict, badges);
  if (cards) patch(main, cards);
  patch(fault, [new Text(trouble)]);
  fault.hidden = !trouble;
}

async function ask() {
  // Built from parts, since fetch refuses a URL that holds a password.
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, { headers: authorization(), signal: AbortSignal.timeout(PATIENCE_MS) });
  return { status: response.status, text: (await response.text()).trim() };
}

async function refresh() {
  const { status, text } = await ask().catch(() => ({}));
  if (status === 200) {
    show(view(JSON.parse(text), query));
  } else if (status === 401 || status === 403) {
    show({ cards: [] });
    await askForToken(status, text);
    await refresh();
  } else if (status) {
    show({ trouble: text });
  } else {
    const trouble = "The coordinator does not answer. What is shown may be out of date.";
    show({ title: "unreachable", badges: [badge("unreachable")], trouble });
  }
}

async function poll() {
  try {
    if (!document.hidden || !main.children.length) await refresh();
  } catch (error) {
    show({ trouble: `The daemon's answer could not be shown. Reload the page. (${error})` });
  }
  setTimeout(poll, REFRESH_MS);
}

document.querySelector("#id").value = query.get("id") ?? "";
poll();
