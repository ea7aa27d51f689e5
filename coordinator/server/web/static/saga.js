// One saga or enqueued call in full.

import { headline, whatToDo } from "./answer.js";
import { badge, card, dim, duration, link, mono, table, words } from "./dom.js";

const MAX_JSON = 2000;
const ANSWERS = {
  completed: "Every step happened.",
  compensated: "It turned back, and every step that happened was undone.",
  compensating: "It turned back, and is undoing its steps.",
  running: "It has not finished yet.",
  stuck: "It has not finished, and keeps failing.",
  paused: "A restore of the log paused it.",
};

const method = (call) => `${call.participant}.${call.method}`;
const json = (text = "") => mono(text.length > MAX_JSON ? `${text.slice(0, MAX_JSON)}…` : text);
const error = ({ error_type, reason, message }) => [error_type || reason, message].filter(Boolean).join(": ");

function wait({ signal, duration_ms }) {
  return (signal ? `wait for "${signal}"` : "sleep") + (duration_ms ? `, ${duration(duration_ms / 1000)}` : "");
}

export function nextAction(next) {
  if (next.asks_function) return `the rest of ${method(next)}, from step ${next.step}`;
  const delay = next.wait?.duration_ms ? `, in ${duration(next.wait.duration_ms / 1000)}` : "";
  const what = next.method ? method(next) + delay : wait(next.wait ?? {});
  return `${next.compensation ? "undo step" : "step"} ${next.step}: ${what}`;
}

function steps({ steps, results_json, enqueued }) {
  const undo = (s) => s.compensate ?? (s.query ? dim("only reads") : s.irreversible ? dim("cannot be undone") : dim("as declared"));
  const rows = steps.map((step, i) => [
    i, `${i}: ${step.wait ? wait(step.wait) : method(step)}${step.with_previous ? ` (with ${i - 1})` : ""}`,
    !step.wait && !enqueued && undo(step), json(step.arguments_json), results_json[i] !== "null" && json(results_json[i]),
  ]);
  return card("full", "Steps", table(["*Step", "*Undone by", "*Arguments", "*Result"], rows, "None has been asked for yet."));
}

function history({ history, steps }) {
  const rows = history.map((event) => {
    const step = steps[event.step];
    const what = step.wait ? wait(step.wait) : method({ ...step, method: event.compensation ? step.compensate : step.method });
    return [
      `${event.step} ${event.compensation} ${event.kind}`,
      `${event.compensation ? "undo " : ""}${event.step}: ${what}`, badge(event.kind),
      event.error ? error(event.error) : json(event.result_json),
      event.transaction_id && link(event.transaction_id, "Explain"), event.attempts, `+${duration(event.after_ms / 1000)}`,
    ];
  });
  const headings = ["*Step", "Outcome", "*Detail", "Transaction", "#Attempts", "#After"];
  return card("full", "History", table(headings, rows, "No attempt has ended yet."));
}

export function saga(match) {
  const { saga: report, identity } = match;
  const { next, cause, enqueued, status } = report;
  const answer = enqueued && !next ? "It was delivered or discarded." : ANSWERS[words(status)];
  return [
    headline(enqueued ? "Enqueued call" : "Saga", status, answer, [
      ["Id", mono(report.saga_id)],
      ["Operation", report.operation_id],
      ["Order key", report.order_key],
      ["Begun by", identity],
      ["Age", duration(report.age_ms / 1000)],
      ["Function", report.function && [method(report.function), " ", json(report.function.arguments_json)]],
      ["Result", json(report.result_json)],
      ["Turned back", cause && `at step ${cause.step}, on ${error(cause)}`],
      ["Next", next && nextAction(next)],
      ["Its key", mono(next?.idempotency_key)],
      ["Obstacle", next?.obstacle],
      ["Unused signals", report.unused_signals.join(", ")],
    ]),
    whatToDo(match), steps(report), history(report),
  ];
}
