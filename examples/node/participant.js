// A durable bank that takes part in transactions: node participant.js NAME FOLDER
//
// Each batch from the coordinator is handled without yielding: change the state, save it once, and
// only then send the answers. So no vote or acknowledgement can leave before its fsync.
import { Store } from "./store.js";
import { connect, metadata } from "./wire.js";

const [name, folder] = process.argv.slice(2);
if (!folder) {
  console.error("Usage: node participant.js NAME FOLDER");
  process.exit(2);
}

// Each method maps an account's balance to its new balance, which is also the result.
const METHODS = {
  balance: (balance) => balance,
  deposit: (balance, { amount }) => balance + positive(amount),
  withdraw(balance, { account, amount }) {
    if (balance < positive(amount)) throw new RangeError(`${account} has only ${balance}`);
    return balance - amount;
  },
};

function positive(amount) {
  if (Number.isSafeInteger(amount) && amount > 0) return amount;
  throw new TypeError("amount must be a whole number above 0");
}

const store = new Store(folder);
// Branches that have not voted PREPARED, by transaction id. They end with the stream.
const branches = new Map();
// The transaction that holds each account. Prepared branches get theirs back before any work.
const locks = new Map();
for (const [id, { accounts }] of store.prepared) accounts.forEach((a) => locks.set(a, id));
// Invocations that wait for a lock, oldest first.
let waiting = [];
let outbox = [];
let dirty = false;

const HANDLERS = {
  welcome({ log }) {
    store.log = log;
    dirty = true;
    store.applied.forEach((id) => outbox.push({ acknowledge: { transactionIds: [id] } }));
    console.log(`${name} attached`);
  },

  invoke(invoke) {
    const id = invoke.transactionId;
    if (!branches.has(id)) branches.set(id, { accounts: new Set(), writes: new Map(), calls: 0 });
    try {
      const calls = invoke.calls.map((c) => [c.method, JSON.parse(c.argumentsJson || "{}")]);
      const accounts = calls.map(([, args]) => args?.account);
      if (!accounts.every((account) => typeof account === "string" && account.length <= 64)) {
        throw new TypeError("account must be a string of at most 64 characters");
      }
      waiting.push({ ...invoke, calls, accounts });
    } catch (error) {
      fail(invoke, error);
    }
  },

  prepare: ({ transactionId }) => vote(transactionId, []),

  decide({ transactionIds, commit }) {
    for (const id of transactionIds) {
      const prepared = store.prepared.get(id);
      if (commit && prepared) {
        for (const [account, balance] of prepared.writes) store.balances.set(account, balance);
        store.applied.add(id);
      }
      // A branch that only read is not acknowledged. "Not found" never counts as applied.
      if (commit && !branches.has(id)) {
        outbox.push({ acknowledge: { transactionIds: [id], vanished: !store.applied.has(id) } });
      }
      if (store.prepared.delete(id)) dirty = true;
      release(id, prepared);
    }
  },

  forget({ transactionIds }) {
    for (const id of transactionIds) if (store.applied.delete(id)) dirty = true;
  },

  quarantine: ({ message }) => console.error(message),
  goodbye: ({ message }) => console.error(message),
};

function release(id, branch = branches.get(id)) {
  branch?.accounts.forEach((account) => locks.delete(account));
  branches.delete(id);
  waiting = waiting.filter((invoke) => invoke.transactionId !== id);
}

// The coordinator answers any failure with an abort, and that releases the branch.
function fail({ number, transactionId, prepare }, { name, message, reason }) {
  const failure = { reason: reason ?? "REASON_APPLICATION_ERROR", errorType: name, message };
  branches.get(transactionId).failed = true;
  outbox.push(
    prepare
      ? { vote: { transactionId, ballot: "BALLOT_NO", failure } }
      : { result: { number, transactionId, failure } },
  );
}

// Runs the invocations whose locks are free, and returns what the others wait for.
function runWaiting() {
  const waits = [];
  waiting = waiting.filter((invoke) => {
    const { transactionId, accounts } = invoke;
    const key = accounts.find((account) => (locks.get(account) ?? transactionId) !== transactionId);
    if (key === undefined) run(invoke);
    else waits.push({ transactionId, key, blockers: [locks.get(key)] });
    return key !== undefined;
  });
  return waits;
}

function run(invoke) {
  const { number, transactionId } = invoke;
  const branch = branches.get(transactionId);
  const resultsJson = [];
  try {
    for (const [method, args] of invoke.calls) {
      locks.set(args.account, transactionId);
      branch.accounts.add(args.account);
      const before = branch.writes.get(args.account) ?? store.balances.get(args.account) ?? 0;
      const after = METHODS[method](before, args);
      if (!Number.isSafeInteger(after)) throw new RangeError("the balance would be too large");
      if (after !== before && invoke.context?.readOnly) {
        throw { reason: "REASON_READ_ONLY_VIOLATED", message: `${method} writes` };
      }
      if (after !== before) branch.writes.set(args.account, after);
      branch.calls++;
      resultsJson.push(JSON.stringify(after));
    }
  } catch (error) {
    return fail(invoke, error);
  }
  if (invoke.prepare) vote(transactionId, resultsJson);
  else outbox.push({ result: { number, transactionId, resultsJson } });
}

function vote(transactionId, resultsJson) {
  const branch = branches.get(transactionId);
  let ballot = "BALLOT_NO";
  if (branch && !branch.failed) ballot = branch.writes.size ? "BALLOT_PREPARED" : "BALLOT_READ_ONLY";
  if (ballot === "BALLOT_PREPARED") {
    branches.delete(transactionId);
    store.prepared.set(transactionId, { accounts: branch.accounts, writes: branch.writes });
    dirty = true;
  }
  outbox.push({ vote: { transactionId, ballot, calls: branch?.calls, resultsJson } });
}

function attach() {
  const participants = connect("Participants");
  const stream = participants.Attach(metadata());
  const send = (message) => stream.write({ messages: [message], position: store.position });
  let welcomed = false;
  let reported = "[]";
  let ended = false;

  stream.on("data", (batch) => {
    if (ended) return;
    for (const message of batch.messages) {
      HANDLERS[message.kind]?.(message[message.kind]);
      welcomed ||= message.kind === "welcome";
    }
    // The coordinator finds deadlocks from these reports, and ends other waits by its timeout.
    const waits = runWaiting();
    if (reported !== (reported = JSON.stringify(waits))) outbox.push({ waits: { waits } });
    if (welcomed) store.log.position = batch.logPosition;
    if (dirty) store.save();
    outbox.forEach(send);
    [outbox, dirty] = [[], false];
  });

  const inquiries = setInterval(() => {
    const transactionIds = [...store.prepared.keys()];
    if (welcomed && transactionIds.length) send({ inquire: { transactionIds } });
  }, 1000);

  stream.on("error", (error) => welcomed && console.error(`${name} detached: ${error.details}`));
  stream.on("status", () => {
    ended = true;
    clearInterval(inquiries);
    participants.close();
    for (const id of branches.keys()) release(id);
    setTimeout(attach, 100 + Math.random() * 400);
  });

  const option = "TRANSACTION_OPTION_CREATE_OR_JOIN";
  const methods = Object.keys(METHODS).map((name) => ({ name, option }));
  const prepared = [...store.prepared.keys()];
  const { storeId, log, applied } = store;
  send({ hello: { name, storeId, methods, prepared, log, appliedCount: applied.size } });
}

attach();
