// The overview, or with ?id= one transaction. Both ask again every two seconds.

import { lines, stackedBars } from "./charts.js";
import { badge, card, duration, el, number, table, words } from "./dom.js";

const REFRESH_MS = 2000;
const PATIENCE_MS = 10000;
const MAX_REASONS = 4;

const main = document.querySelector("main");
const fault = document.querySelector("#fault");
const verdict = document.querySelector("#verdict");

const count = (value) => (value ? number(value) : el("span.dim", "0"));
const figure = (value, unit) => el("p.figure", value, el("small", unit));
const more = (hidden, command) => hidden > 0 && el("p.dim", `And ${number(hidden)} more: `, el("code", command));

function link(id, text = id) {
  return Object.assign(el(text === id ? "a.id" : "a", text), { href: `?id=${encodeURIComponent(id)}` });
}

function attention({ concerns, concern_count }) {
  const rows = concerns.map(({ kind, text, command, transaction_id }) =>
    el("div.concern", badge(kind), el(
      "p", text, " ",
      command ? el("code", command) : null, " ",
      transaction_id ? link(transaction_id, "Explain") : null,
    )),
  );
  return rows.length > 0 && card(
    "alarm", "Needs attention",
    el("div.stack", rows, more(concern_count - rows.length, "txcoord participants")),
  );
}

function throughput(samples) {
  const values = samples.map((sample) => sample.committed / sample.span_s);
  return card(
    "third", "Throughput", figure(number(values.at(-1) ?? 0), "commits/s"),
    lines("Commits per second", samples, [{ name: "committed", values }], number),
  );
}

function latency(samples) {
  const series = ["p50", "p99"].map((name) => ({ name, values: samples.map((s) => s[`commit_${name}_s`]) }));
  const [median, tail] = series.map(({ values }) => values.at(-1) ?? null);
  return card(
    "third", "Commit latency",
    median === null ? figure("–", "no commits just now") : figure(duration(median), `p50, and ${duration(tail)} p99`),
    lines("Commit latency", samples, series, duration),
  );
}

function aborts(samples) {
  const totals = new Map();
  for (const [reason, n] of samples.flatMap((sample) => Object.entries(sample.aborts))) {
    totals.set(reason, (totals.get(reason) ?? 0) + n);
  }
  const ranked = [...totals.keys()].sort((a, b) => totals.get(b) - totals.get(a));
  const rate = (reasons) => samples.map((s) => reasons.reduce((sum, r) => sum + (s.aborts[r] ?? 0), 0) / s.span_s);
  const series = ranked.slice(0, MAX_REASONS).sort().map((reason) => ({ name: words(reason), values: rate([reason]) }));
  if (ranked.length > MAX_REASONS) series.push({ name: "other", values: rate(ranked.slice(MAX_REASONS)) });
  return card(
    "third", "Aborts by reason", figure(number(rate(ranked).at(-1) ?? 0), "aborts/s"),
    stackedBars("Aborts per second, by reason", samples, series, number),
  );
}

function participants({ participants, participant_count }) {
  const state = (p) => (p.attachments ? "attached" : p.quarantine ? "quarantined" : p.retired ? "retired" : "detached");
  const rows = participants.map((p) => [
    p.name, badge(state(p)), ...[p.attachments, p.unconfirmed, p.in_doubt_total, p.heuristic_total].map(count),
  ]);
  const headings = ["Name", "State", "#Processes", "#Unconfirmed", "#In doubt", "#Heuristic"];
  return card(
    "half", "Participants", table(headings, rows, "None has attached yet."),
    more(participant_count - rows.length, "txcoord participants"),
  );
}

function contention(keys) {
  const rows = keys.map(({ key, participant, waits }) => [
    el("span.id", key), participant, Object.assign(el("meter"), { max: keys[0].waits, value: waits }), number(waits),
  ]);
  return card("half", "Most contended keys", table(["Key", "Participant", "", "#Waits"], rows, "Nothing has waited for a lock lately."));
}

function transactions({ transactions, remaining }) {
  const rows = transactions.map((t) => [
    link(t.transaction_id), badge(t.state), t.participants.join(", "), t.waiting_for.join(", "),
    "age_s" in t ? duration(t.age_s) : "–",
  ]);
  return card(
    "full", "Oldest unfinished transactions",
    table(["Id", "State", "Participants", "Waiting for", "#Age"], rows, "None at this instant."),
    more(remaining, "txcoord list"),
  );
}

function sagas(list, counts, calls) {
  const rows = list.map((s) => [el("span.id", s.saga_id), badge(s.status), s.operation_id, s.next, duration(s.age_s)]);
  const present = [
    ...Object.entries(counts).sort(),
    ...Object.entries(calls).sort().map(([status, n]) => [`enqueued and ${status}`, n]),
  ].filter(([, n]) => n);
  const summary = present.map(([status, n]) => `${number(n)} ${status}`).join(", ");
  return card(
    "full", summary ? `Sagas: ${summary}` : "Sagas",
    table(["Id", "Status", "Operation", "Next", "#Age"], rows, "None is unfinished."),
    more(present.reduce((sum, [, n]) => sum + n, 0) - rows.length, "txcoord sagas"),
  );
}

function availability({ role, name, leader, lease_s, synchronous, takeovers }) {
  const replication = synchronous ? badge("synchronous", "good") : badge("not synchronous", "warn");
  const row = [name, badge(role), leader, replication, duration(lease_s), count(takeovers)];
  return card(
    "full", "High availability",
    table(["This daemon", "Role", "Leader", "Log replication", "#Lease", "#Takeovers"], [row]),
    role === "standby" && el("p.dim", "Transactions are on the leader's page."),
  );
}

function overview(data) {
  const { status, samples, leadership } = data;
  if (!status) {
    document.title = "standby · txcoord";
    verdict.replaceChildren(badge("standby"));
    return [availability(leadership)];
  }
  const troubles = status.concern_count;
  document.title = troubles ? `(${troubles}) txcoord` : "txcoord";
  verdict.replaceChildren(troubles ? badge("needs attention", "bad") : badge(status.stopping ? "stopping" : "healthy"));
  return [
    attention(status), throughput(samples), latency(samples), aborts(samples), leadership && availability(leadership),
    participants(data), contention(status.contended_keys), transactions(data.listing), sagas(data.sagas, status.sagas, status.enqueued_calls),
    el("footer", `Log ${status.log_id} · epoch ${status.epoch_id} · this page changes nothing`),
  ];
}

function when(moment) {
  if (!("ago_s" in moment)) return el("span.dim", "–");
  return moment.ago_s < 0 ? `in ${duration(-moment.ago_s)}` : `${duration(moment.ago_s)} ago`;
}

function transaction(report) {
  document.title = `${words(report.state)} · txcoord`;
  verdict.replaceChildren();
  const facts = [
    ["Decision", report.decision],
    ["Reason", [report.abort_reason, report.abort_message].filter(Boolean).join(": ")],
    ["Operation", report.operation_id],
    ["Begun by", report.identity],
    ...report.waits.map((wait) => ["Waits for", wait]),
  ];
  const advice = report.advice.split("`").map((text, i) => (i % 2 ? el("code", text) : text));
  const first = report.timeline[0]?.ago_s;
  const after = (m) => (m.ago_s < first ? `+${duration(first - m.ago_s)}` : "");
  const timeline = report.timeline.map((m) => [when(m), m.text, after(m)]);
  const branches = report.branches.map((b) => [b.participant, badge(b.state), badge(b.attached ? "attached" : "detached")]);
  return [
    card("full", "Transaction", el(
      "div.stack",
      el("div.concern", badge(report.state), el("span.id", report.transaction_id)),
      facts.filter(([, text]) => text).map(([title, text]) => el("div.concern", el("span.dim", title), el("span", text))),
    )),
    card("full", "What to do", el("div.stack", el("p", advice), report.commands.map((text) => el("p", el("code", text))))),
    card("half", "Timeline", table(["When", "What", "#After"], timeline, "Nothing is known.")),
    card("half", "Branches", table(["Participant", "Branch", "Process"], branches, "None is known.")),
  ];
}

async function refresh() {
  const isOne = new URLSearchParams(location.search).has("id");
  // Built from parts, since fetch refuses a URL that holds a password.
  const url = new URL(isOne ? `transaction.json${location.search}` : "overview.json", location.origin + location.pathname);
  try {
    const response = await fetch(url, { signal: AbortSignal.timeout(PATIENCE_MS) }).catch(() => {
      verdict.replaceChildren(badge("unreachable"));
      throw new Error("The coordinator does not answer. What is shown may be out of date.");
    });
    if (!response.ok) {
      verdict.replaceChildren();
      throw new Error(await response.text());
    }
    const parts = (isOne ? transaction : overview)(await response.json());
    // Redrawing would take away what the reader is about to copy, or to follow.
    const isBusy = main.contains(document.activeElement) || String(getSelection()) && main.contains(getSelection().anchorNode);
    if (!isBusy) main.replaceChildren(...parts.filter(Boolean));
    fault.hidden = true;
  } catch (error) {
    fault.textContent = error.message;
    fault.hidden = false;
  }
}

async function poll() {
  if (!document.hidden || !main.children.length) await refresh();
  setTimeout(poll, REFRESH_MS);
}

poll();
