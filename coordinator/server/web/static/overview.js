// The front page: what needs attention, and what is going on.

import { charts } from "./charts.js";
import { badge, card, command, dim, duration, el, having, keyed, link, mono, number, table } from "./dom.js";
import { nextAction } from "./saga.js";

const count = (value) => (value ? number(value) : dim("0"));
const more = (hidden, text) => hidden > 0 && keyed("more", el("p.dim", `And ${number(hidden)} more: `, command(text)));

function attention({ concerns, concern_count }) {
  const rows = concerns.map((concern) =>
    keyed(`${concern.kind} ${concern.participant}`, el("div.fact", badge(concern.kind), el(
      "div",
      el("p", concern.text),
      el("p.actions", concern.command && command(concern.command), concern.transaction_id && link(concern.transaction_id, "Explain")),
    ))),
  );
  return rows.length > 0 && card(
    "alarm", "Needs attention", el("div.stack", rows, more(concern_count - rows.length, "txcoord participants")),
  );
}

function firstSteps(address) {
  return card("full", "Get started", el(
    "div.stack",
    el("p", "No participant has attached yet. Start yours, and your clients, with this in their environment:"),
    el("p", command(`TXCOORD_ADDRESS=${address}`)),
    el("p.dim", "Where tokens are needed, each also gets its own in ", command("TXCOORD_TOKEN")),
    el("p.dim", "To watch an example that runs by itself: ", command("txcoord demo")),
  ));
}

function participants({ participants, participant_count }) {
  const state = (p) => (p.attachments ? "attached" : p.quarantine ? "quarantined" : p.retired ? "retired" : "detached");
  const rows = participants.map((p) => [
    p.name, p.name, badge(state(p)), ...[p.attachments, p.unconfirmed, p.in_doubt_total, p.heuristic_total].map(count),
  ]);
  const headings = ["*Name", "State", "#Processes", "#Unconfirmed", "#In doubt", "#Heuristic"];
  return card(
    "half", "Participants", table(headings, rows, "None has attached yet."),
    more(participant_count - rows.length, "txcoord participants"),
  );
}

function contention(keys) {
  const rows = keys.map(({ key, participant, waits }) => [
    JSON.stringify([participant, key]), mono(key), participant,
    having({ max: keys[0].waits, value: waits }, el("meter")), number(waits),
  ]);
  const headings = ["*Key", "*Participant", "", "#Waits"];
  return card("half", "Most contended keys", table(headings, rows, "Nothing has waited for a lock lately."));
}

function transactions({ transactions, remaining }) {
  const rows = transactions.map((t) => [
    t.transaction_id, link(t.transaction_id), badge(t.state), t.participants.join(", "), t.waiting_for.join(", "),
    "age_s" in t ? duration(t.age_s) : "–",
  ]);
  return card(
    "full", "Oldest unfinished transactions",
    table(["Id", "State", "*Participants", "*Waiting for", "#Age"], rows, "None at this instant."),
    more(remaining, "txcoord list"),
  );
}

function sagas(list, status) {
  const rows = list.map((s) => [
    s.saga_id, link(s.saga_id), badge(s.status), s.enqueued ? dim("enqueued call") : s.operation_id,
    nextAction(s.next), duration(s.age_ms / 1000),
  ]);
  const present = [
    ...Object.entries(status.sagas).sort(),
    ...Object.entries(status.enqueued_calls).sort().map(([name, n]) => [`enqueued and ${name}`, n]),
  ].filter(([, n]) => n);
  const summary = present.map(([name, n]) => `${number(n)} ${name}`).join(", ");
  return keyed("sagas", card(
    "full", `Sagas and enqueued calls${summary && `: ${summary}`}`,
    table(["Id", "Status", "*Operation", "*Next", "#Age"], rows, "None is unfinished."),
    more(present.reduce((sum, [, n]) => sum + n, 0) - rows.length, "txcoord sagas"),
  ));
}

function availability({ role, name, leader, lease_s, synchronous, takeovers }) {
  const replication = badge(synchronous ? "synchronous" : "not synchronous");
  const row = [name, name, badge(role), leader, replication, duration(lease_s), count(takeovers)];
  return card(
    "full", "High availability",
    table(["*This daemon", "Role", "*Leader", "Log replication", "#Lease", "#Takeovers"], [row]),
    role === "standby" && el("p.dim", "Transactions are on the leader's page."),
  );
}

function footer({ version, certificate_expires, log_id, epoch_id }, address) {
  const items = [
    `txcoord ${version}`, address && `at ${address}`, certificate_expires && `certificate expires ${certificate_expires}`,
    log_id && `log ${log_id}`, epoch_id && `epoch ${epoch_id}`,
  ];
  return el("footer", items.filter(Boolean).map((text) => el("span", text)));
}

export function overview(data) {
  const { status, address } = data;
  const leadership = status.leadership && availability(status.leadership);
  if (!data.listing) {
    return { title: "standby", badges: [badge("standby")], cards: [attention(status), leadership, footer(status)] };
  }
  const troubles = status.concern_count;
  return {
    title: troubles ? `(${troubles})` : "",
    badges: [badge(troubles ? "needs attention" : status.stopping ? "stopping" : "healthy")],
    cards: [
      attention(status), !data.participant_count && firstSteps(address), ...charts(data), leadership,
      participants(data), contention(status.contended_keys), transactions(data.listing), sagas(data.sagas, status),
      footer(status, address),
    ],
  };
}
