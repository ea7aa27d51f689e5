// One transaction in full.

import { headline, whatToDo } from "./answer.js";
import { badge, card, dim, duration, el, mono, table, words } from "./dom.js";

const ANSWERS = {
  committed: "It committed.",
  confirming: "It committed, and is being applied.",
  stuck: "It committed, but is not yet applied everywhere.",
  aborted: "It did not commit.",
  heuristic: "A participant did not follow the decision.",
  "in doubt": "This log cannot say whether it committed.",
  unknown: "This log cannot say whether it committed.",
};

function when(moment) {
  if (!("ago_s" in moment)) return dim("–");
  return moment.ago_s < 0 ? `in ${duration(-moment.ago_s)}` : `${duration(moment.ago_s)} ago`;
}

export function transaction(report) {
  const first = report.timeline[0]?.ago_s;
  const after = (m) => (m.ago_s < first ? `+${duration(first - m.ago_s)}` : "");
  const timeline = report.timeline.map((m) => [m.text, m.text, when(m), after(m)]);
  const branches = report.branches.map((b) => [
    b.participant, b.participant, badge(b.state), badge(b.attached ? "attached" : "detached"),
  ]);
  const isAborted = words(report.state) === "aborted";
  const answer = isAborted && !report.abort_reason ? "It aborted, or only read." : ANSWERS[words(report.state)];
  return [
    headline("Transaction", report.state, answer ?? "It is not decided yet.", [
      ["Id", mono(report.transaction_id)],
      ["Operation", report.operation_id],
      ["Begun by", report.identity],
      ["Decision", report.decision],
      ["Reason", [report.abort_reason, report.abort_message].filter(Boolean).join(": ")],
      ["Retries", isAborted && "A retry has another id, and may have committed. Search for the operation id."],
      ["Waits for", report.waits.length > 0 && report.waits.map((wait) => el("p", wait))],
    ]),
    whatToDo(report),
    card("half", "Timeline", table(["*What", "#When", "#After"], timeline, "Nothing is known.")),
    card("half", "Branches", table(["*Participant", "Branch", "Process"], branches, "None is known.")),
  ];
}
