// The same bank on PostgreSQL: node postgres.js NAME URL
//
// The database holds the locks, the prepared branches and the evidence, so several processes may
// run under one name.
import { randomBytes } from "node:crypto";
import pg from "pg";
import { connect, metadata } from "./wire.js";

const [name, url] = process.argv.slice(2);
if (!url) {
  console.error("Usage: node postgres.js NAME URL");
  process.exit(2);
}

// Each returns the balance, which is 0 for an account that has no row.
const METHODS = {
  balance: (db, { account }) => one(db, "select balance from bank_accounts where name = $1", account),
  deposit: (db, { account, amount }) =>
    one(
      db,
      `insert into bank_accounts values ($1, $2) on conflict (name)
       do update set balance = bank_accounts.balance + $2 returning balance`,
      account,
      positive(amount),
    ),
  async withdraw(db, { account, amount }) {
    const sql = `update bank_accounts set balance = balance - $2
                 where name = $1 and balance >= $2 returning balance`;
    const left = await one(db, sql, account, positive(amount));
    if (left === undefined) throw new RangeError(`${account} has less than ${amount}`);
    return left;
  },
};

function positive(amount) {
  if (Number.isSafeInteger(amount) && amount > 0) return amount;
  throw new TypeError("amount must be a whole number above 0");
}

const all = async (db, text, ...values) =>
  (await db.query({ text, values, rowMode: "array" })).rows.flat();
const one = async (...query) => (await all(...query))[0];
const report = (error) => console.error(error.message);

// No branch uses these connections, so a decision never waits behind the locks that it frees.
const control = new pg.Pool({ connectionString: url }).on("error", report);
await control.query(`
  select pg_advisory_xact_lock(7420);
  create table if not exists bank_accounts (name text primary key, balance bigint not null);
  create table if not exists bank_applied (transaction_id text primary key);
  create table if not exists bank_store (store_id text not null, log jsonb);
  insert into bank_store select '${randomBytes(8).toString("hex")}'
  where not exists (select from bank_store)`);
const storeId = await one(control, "select store_id from bank_store");

const prefix = `bank:${storeId}:`;
const gid = (id) => pg.escapeLiteral(prefix + id);
const applied = () => all(control, "select transaction_id from bank_applied");
const prepared = () =>
  all(
    control,
    `select substr(gid, length($1) + 1) from pg_prepared_xacts
     where database = current_database() and starts_with(gid, $1)`,
    prefix,
  );

// Does nothing if the branch is not there, which says nothing of how it ended.
async function finish(verb, id) {
  await control.query(`${verb} prepared ${gid(id)}`).catch((error) => {
    if (error.code !== "42704") throw error;
  });
}

function failureOf(error) {
  const { code = "", name: errorType, message } = error;
  if (code === "25006") return { reason: "REASON_READ_ONLY_VIOLATED", message };
  if (code === "40P01") return { reason: "REASON_DEADLOCK", retryable: true, message };
  // Classes 22 and 23 are bad data and broken constraints.
  if (error instanceof RangeError || error instanceof TypeError || /^2[23]/.test(code)) {
    return { reason: "REASON_APPLICATION_ERROR", errorType, message };
  }
  return { reason: "REASON_RESOURCE_ERROR", retryable: true, message };
}

// A transaction on a connection of its own, until it is prepared or undone.
class Branch {
  calls = 0;
  running = 0;

  constructor(id, readOnly) {
    this.id = id;
    this.db = new pg.Client(url).on("error", () => {});
    this.queue = Promise.resolve();
    this.run(async () => {
      await this.db.connect();
      this.pid = await one(this.db, "select pg_backend_pid()");
      await this.db.query(readOnly ? "begin read only" : "begin");
    }).catch(() => {});
  }

  // One piece of work at a time. After a failure, all that follows fails too.
  run(work) {
    this.running++;
    this.queue = this.queue.then(() => {
      if (this.undone) throw new Error("The branch is undone.");
      return work();
    });
    return this.queue.finally(() => this.running--);
  }

  async call(calls) {
    const resultsJson = [];
    for (const { method, argumentsJson } of calls) {
      resultsJson.push((await METHODS[method](this.db, JSON.parse(argumentsJson || "{}"))) ?? "0");
      this.calls++;
    }
    return resultsJson;
  }

  async prepare() {
    if (!(await one(this.db, "select pg_current_xact_id_if_assigned()"))) return "BALLOT_READ_ONLY";
    // The evidence is part of the branch, so it exists exactly if the branch commits.
    await this.db.query("insert into bank_applied values ($1)", [this.id]);
    // In a failed transaction this rolls back, and raises nothing.
    const { command } = await this.db.query(`prepare transaction ${gid(this.id)}`);
    if (command !== "PREPARE") throw new Error("The branch has failed.");
    await this.db.end();
    return "BALLOT_PREPARED";
  }

  // Never touches what is prepared. Closing alone would not end a wait for a lock.
  async undo() {
    this.undone = true;
    if (this.running && this.pid) {
      await control.query("select pg_terminate_backend($1)", [this.pid]).catch(report);
    }
    await this.queue.catch(() => {});
    await this.db.end();
  }
}

async function attach() {
  const hello = {
    name,
    storeId,
    shared: true,
    methods: Object.keys(METHODS).map((name) => ({
      name,
      option: "TRANSACTION_OPTION_CREATE_OR_JOIN",
    })),
    log: await one(control, "select log from bank_store"),
    prepared: await prepared(),
  };
  const evidence = await applied();
  const participants = connect("Participants");
  const stream = participants.Attach(metadata());
  // Branches of this stream that have not voted PREPARED.
  const branches = new Map();
  let ended = false;
  let bound, rescans;
  const send = (message) => ended || stream.write({ messages: [message] });

  async function vote(transactionId, work) {
    const branch = branches.get(transactionId);
    try {
      if (!branch) throw new Error("The branch is unknown.");
      const [resultsJson, ballot] = await branch.run(async () => {
        await bound;
        return [await branch.call(work), await branch.prepare()];
      });
      if (ballot === "BALLOT_PREPARED") branches.delete(transactionId);
      send({ vote: { transactionId, ballot, calls: branch.calls, resultsJson } });
    } catch (error) {
      send({ vote: { transactionId, ballot: "BALLOT_NO", failure: failureOf(error) } });
    }
  }

  async function decide(id, commit) {
    const branch = branches.get(id);
    branches.delete(id);
    await branch?.undo();
    if (!commit) return finish("rollback", id);
    // It only read.
    if (branch) return;
    await finish("commit", id);
    const found = await one(control, "select 1 from bank_applied where transaction_id = $1", id);
    send({ acknowledge: { transactionIds: [id], vanished: !found } });
  }

  // A prepare can land late, a rollback can fail, and a replica can die.
  async function rescan() {
    for (const [kind, list] of [["inquire", prepared], ["acknowledge", applied]]) {
      const transactionIds = await list();
      if (transactionIds.length) send({ [kind]: { transactionIds } });
    }
  }

  const handlers = {
    async welcome({ log, pingIntervalMs }) {
      send({ acknowledge: { transactionIds: evidence } });
      rescans = setInterval(() => rescan().catch(report), Math.min(pingIntervalMs, 1000));
      bound = control.query("update bank_store set log = $1", [log]);
      await bound.then(() => console.log(`${name} attached`), () => stream.cancel());
    },
    async invoke({ number, transactionId, calls, prepare, context }) {
      if (!branches.has(transactionId)) {
        branches.set(transactionId, new Branch(transactionId, context?.readOnly));
      }
      if (prepare) return vote(transactionId, calls);
      const branch = branches.get(transactionId);
      await branch.run(() => branch.call(calls)).then(
        (resultsJson) => send({ result: { number, transactionId, resultsJson } }),
        (error) => send({ result: { number, transactionId, failure: failureOf(error) } }),
      );
    },
    prepare: ({ transactionId }) => vote(transactionId, []),
    // After an error it says nothing. The coordinator repeats a commit, and a rescan finds the rest.
    decide: ({ transactionIds, commit }) =>
      Promise.all(transactionIds.map((id) => decide(id, commit))),
    forget: ({ transactionIds }) =>
      control.query("delete from bank_applied where transaction_id = any($1)", [transactionIds]),
    quarantine: async (message) => report(message),
    goodbye: async (message) => report(message),
  };

  stream.on("data", ({ messages }) => {
    if (ended) return;
    for (const message of messages) handlers[message.kind]?.(message[message.kind]).catch(report);
  });
  stream.on("error", (error) => bound && console.error(`${name} detached: ${error.details}`));
  send({ hello: { ...hello, appliedCount: evidence.length } });
  await new Promise((resolve) => stream.on("status", resolve));
  ended = true;
  clearInterval(rescans);
  participants.close();
  await Promise.all([...branches.values()].map((branch) => branch.undo()));
}

for (;;) {
  await attach().catch(report);
  await new Promise((resolve) => setTimeout(resolve, 100 + Math.random() * 400));
}
