"""Copies of the Node participants: broken ones, and ones that differ as the protocol allows."""

import secrets
import sys
from pathlib import Path

from coordinator.cli.conform.rules import RULES
from coordinator.cli.conform.stand_in import Patience
from coordinator.cli.conform.steps import Steps
from coordinator.cli.conform.trial import try_rules

PYTHON_BANK = [sys.executable, str(Path(__file__).with_name("bank.py"))]

_ON_START = "const store = new Store(folder);"
_ON_END = "for (const id of branches.keys()) release(id);"
_DROP_PREPARED = (
    "for (const [id, p] of store.prepared) { release(id, p); store.prepared.delete(id) }"
    "store.save();"
)
_RELOCK = "for (const [id, { accounts }] of store.prepared) accounts.forEach"
_IS_LOCKED = "(locks.get(account) ?? transactionId) !== transactionId"
_READ = "branch.writes.get(args.account) ?? store.balances.get(args.account)"
_VOTE = "  outbox.push({ vote: { transactionId, ballot, calls"
_WAIT = "else waits.push({ transactionId, key, blockers: [locks.get(key)] });"
_APPLY = "of prepared.writes) store"
_PREPARE = (
    "store.prepared.set(transactionId, { accounts: branch.accounts, writes: branch.writes });"
)
_RELEASE = "release(id, prepared);"
_ONLY_READS = "invoke.calls[0][0] !== 'balance' && "

# By name: the rule that it breaks, and the replacements that make it from participant.js.
BROKEN = {
    "loses_commits": ("commit", {"store.balances.set(account, balance)": "{}"}),
    "applies_one_write": ("commit", {_APPLY: "of [...prepared.writes].slice(-1)) store"}),
    "miscounts_calls": ("answers", {"calls: branch?.calls": "calls: 1"}),
    "speaks_before_welcome": (
        "hello",
        {"applied.size } });": "applied.size } }); send({ inquire: {} });"},
    ),
    "dies_of_unknown_messages": ("unknown-messages", {"kind]?.(": "kind]("}),
    "applies_aborts": ("abort", {"commit && prepared": "prepared"}),
    "runs_aborted_calls": (
        "abort",
        {"invoke.transactionId !== id": "true", "  branches.delete(id);": ""},
    ),
    "votes_for_unknown_branches": ("vote-no", {'ballot = "BALLOT_NO";': "ballot = 2;"}),
    "votes_after_a_failure": ("vote-no", {"branch && !branch.failed": "branch"}),
    "writes_when_read_only": ("read-only", {"invoke.context?.readOnly": "false"}),
    "rolls_back_on_a_lost_stream": ("keep-prepared", {_ON_END: _ON_END + _DROP_PREPARED}),
    "rolls_back_on_shutdown": (
        "keep-prepared",
        {_ON_START: f"{_ON_START} process.on('SIGTERM', () => {{{_DROP_PREPARED}}});"},
    ),
    "votes_before_saving": (
        "durable-vote",
        {"if (dirty) store.save();": "if (dirty) setTimeout(() => store.save(), 2000);"},
    ),
    "saves_only_what_prepares_at_once": (
        "durable-vote",
        {"=> vote(transactionId, []),": "=> { vote(transactionId, []); dirty = false; },"},
    ),
    "lets_locks_expire": (
        "await-decision",
        {_PREPARE: f"{_PREPARE} setTimeout(() => locks.clear(), 200);"},
    ),
    "rolls_back_on_a_timeout": (
        "await-decision",
        {_VOTE: f"setTimeout(() => {{{_DROP_PREPARED}}}, 200);{_VOTE}"},
    ),
    "never_inquires": ("await-decision", {"welcomed && transactionIds.length": "false"}),
    "keeps_unprepared_branches": ("undo-unprepared", {_ON_END: ""}),
    "keeps_evidence_in_memory": ("evidence", {_ON_START: f"{_ON_START} store.applied.clear();"}),
    "acknowledges_before_saving": (
        "evidence",
        {"delete(id)) dirty = true;\n      rel": "delete(id));rel"},
    ),
    "takes_not_found_for_a_commit": ("not-found", {"!store.applied.has(id)": "false"}),
    "takes_no_locks": ("write-locks", {_IS_LOCKED: "false"}),
    "restarts_without_locks": ("write-locks", {_RELOCK: "[].forEach"}),
    "frees_the_lock_that_an_aborted_call_waited_for": (
        "write-locks",
        {
            "  branches.delete(id);": (
                "branches.delete(id); for (const w of waiting)"
                "if (w.transactionId === id) w.accounts.forEach((a) => locks.delete(a));"
            )
        },
    ),
    "saves_one_prepared_branch": (
        "side-by-side",
        {_ON_START: f"{_ON_START} store.prepared = new Map([...store.prepared].slice(-1));"},
    ),
    "applies_the_first_of_a_decide": (
        "side-by-side",
        {_APPLY: "of id === transactionIds[0] ? prepared.writes : []) store"},
    ),
    "prepares_a_copy_of_everything": (
        "side-by-side",
        {"writes: branch.writes }": "writes: new Map([...store.balances, ...branch.writes]) }"},
    ),
    "aborts_every_branch": (
        "side-by-side",
        {_RELEASE: f"{_RELEASE} if (!commit) {{{_DROP_PREPARED}}}"},
    ),
    "shows_prepared_writes": (
        "private-writes",
        {
            _IS_LOCKED: _ONLY_READS + _IS_LOCKED,
            _READ: f"new Map([...store.prepared.values()][0]?.writes).get(args.account) ?? {_READ}",
        },
    ),
    "frees_read_locks_at_the_vote": (
        "read-locks",
        {_VOTE: f"if (ballot === 'BALLOT_READ_ONLY') locks.clear();{_VOTE}"},
    ),
    "reads_past_a_prepared_branch": ("fresh-reads", {_IS_LOCKED: _ONLY_READS + _IS_LOCKED}),
    "unlocks_before_applying": (
        "fresh-reads",
        {
            "store.balances.set(account, balance)": (
                "setImmediate(() => store.balances.set(account, balance))"
            ),
        },
    ),
    "blocks_the_stream": (
        "no-blocking",
        {"if (ended) return;": "if (ended || waiting.length) return;"},
    ),
    "never_clears_waits": ("waits", {"stringify(waits)))": "stringify(waits)) && waits.length)"}),
    "changes_its_store_id": (
        "identity",
        {_ON_START: f"{_ON_START} store.storeId = `${{Date.now()}}`;"},
    ),
    "forgets_its_log": ("identity", {_ON_START: f"{_ON_START} store.log = null;"}),
    "resets_its_position": ("identity", {_ON_START: f"{_ON_START} store.position = 1;"}),
    "does_not_save_what_it_recovers": (
        "recovery",
        {
            _ON_START: (
                f"{_ON_START} const recovered = new Set(store.prepared.keys());"
                "const save = store.save.bind(store);"
                "store.save = () => { const all = store.prepared;"
                "store.prepared = [...all].filter(([id]) => !recovered.has(id));"
                "save(); store.prepared = all; };"
            )
        },
    ),
    "commits_what_it_recovers": (
        "recovery",
        {
            _ON_START: f"{_ON_START} const recovered = new Set(store.prepared.keys());",
            "commit && prepared": "(commit || recovered.has(id)) && prepared",
        },
    ),
}

# The same, from postgres.js.
BROKEN_ON_SQL = {
    "is_not_shared": ("fresh-reads", {"shared: true,": ""}),
    "takes_not_found_for_a_commit": ("not-found", {"vanished: !found": "vanished: false"}),
    "rolls_back_on_a_lost_stream": (
        "keep-prepared",
        {
            "  ended = true;": (
                "ended = true;for (const id of await prepared()) await finish('rollback', id);"
            )
        },
    ),
}

ALLOWED = {
    "refuses_to_wait": {
        _WAIT: "else fail(invoke, { message: 'Locked.' });",
        "return key !== undefined;": "return false;",
    },
    "has_one_lock": {
        _IS_LOCKED: "[...locks.values()].some((holder) => holder !== transactionId)",
        "blockers: [locks.get(key)]": "blockers: [...locks.values()]",
    },
    "sends_nothing_optional": {
        _WAIT: "",
        ", position: store.position": "",
        ", appliedCount: applied.size": "",
    },
    "drops_its_stream_now_and_then": {
        _ON_START: f"{_ON_START} let batches = 0;",
        "if (ended) return;": "if (ended) return; if (++batches === 60) return stream.cancel();",
    },
}


def node_bank(example, replacements=None, url=None):
    """The command of a Node participant, or of a changed copy."""
    path = example / ("postgres.js" if url else "participant.js")
    if replacements:
        source = path.read_text()
        for old, new in replacements.items():
            assert source.count(old) == 1, old
            source = source.replace(old, new)
        (path := example / f"copy-{secrets.token_hex(4)}.js").write_text(source)
    if url:
        return ["node", str(path), "bank", url]
    return ["sh", "-c", 'node "$0" bank "$TXCOORD_CONFORM_DIR"', str(path)]


async def conform(command, *rules, answer_s=10, attach_s=60):
    """The verdicts, by rule."""
    steps = Steps(command, Patience(answer_s, attach_s, hold_s=0.5))
    return {v.rule: v for v in await try_rules(steps, rules or list(RULES), lambda _: None)}


def not_passed(verdicts):
    return {rule: v.result for rule, v in verdicts.items() if v.result != "passed"}


def explain(verdicts):
    failed = [v for v in verdicts.values() if v.result == "failed"]
    return "\n".join(line for v in failed for line in (v.rule, v.cause, *v.exchange, *v.output))
