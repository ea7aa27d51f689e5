// What a search found: one thing in full, several to choose from, or nothing.

import { badge, card, el, facts, having, keyed, link, table, words } from "./dom.js";
import { saga } from "./saga.js";
import { transaction } from "./transaction.js";

const stateOf = (match) => match.saga?.status ?? match.transaction.state;

function choices(matches) {
  const rows = matches.map((match) => {
    const { saga_id, transaction_id, operation_id } = match.saga ?? match.transaction;
    const id = saga_id ?? transaction_id;
    return [id, link(id), badge(stateOf(match)), operation_id, match.identity];
  });
  return card("full", "Several things go by this id", table(["Id", "State", "*Operation", "*Begun by"], rows));
}

function nothing(query, remarks) {
  const pairs = ["id", "identity", "caller", "service"].map((name) => [name[0].toUpperCase() + name.slice(1), query.get(name)]);
  return card("full", "Search", el("p.answer", "No commit is on record."), el("div.stack", facts(pairs), remarks));
}

function keyForm(query) {
  const input = (name, attributes) =>
    having({ name, value: query.get(name) ?? "", autocapitalize: "off", ...attributes }, el("input"));
  return card("full", "Is it an Idempotency-Key?", el(
    "form.fields",
    input("id", { type: "hidden" }),
    el("label", "Caller: the user, as the application names them", input("caller", { required: "" })),
    el("label", "Service, unless it is a participant's name", input("service")),
    el("button", "Search"),
  ));
}

export function results({ matches, notes, warnings }, query) {
  const remarks = [...warnings.map((text) => el("p.warning", text)), ...notes.map((text) => el("p", text))];
  if (!matches.length) return { title: "no record", cards: [nothing(query, remarks), keyForm(query)] };
  const note = remarks.length > 0 && keyed("note", el("div.warning", remarks));
  if (matches.length > 1) return { title: "several", cards: [note, choices(matches)] };
  const [match] = matches;
  return { title: words(stateOf(match)), cards: [note, ...(match.saga ? saga(match) : transaction(match.transaction))] };
}
