// The two cards that head a transaction and a saga alike.

import { badge, card, command, el, facts, keyed } from "./dom.js";

export function headline(title, state, sentence, pairs) {
  return card("full", title, el("p.answer", el("span", sentence), badge(state)), facts(pairs));
}

/** The advice may quote names, so none of it is taken for a command. */
export function whatToDo({ advice, commands }) {
  return card("full", "What to do", el("div.stack", el("p", advice), commands.map((text) => keyed(text, el("p", command(text))))));
}
