"""A PostgreSQL server as asyncpg shows it, for just the statements that the real resource sends.

Each row is locked exclusively until its transaction ends. Emits "database prepared" (server,
transaction id) and "database finished" (server, transaction id, whether committed).
"""

import asyncio
import itertools
import re
from collections import deque
from functools import partial
from types import SimpleNamespace

from participant_sdk.sql import Postgres
from participant_sdk.sql._base.gids import Gid
from tests.simulation.loop import halt_if_killed

READ = "select value from rows where key = $1 for update"
WRITE = "update rows set value = $2 where key = $1"
_STOPPED_WAITING = SimpleNamespace(as_dict=lambda: {"server_source_filename": "syncrep.c"})


class SqlError(Exception):
    def __init__(self, sqlstate):
        super().__init__(f"SQLSTATE {sqlstate}")
        self.sqlstate = sqlstate


class _Blocked(Exception):
    pass


class _Transaction:
    def __init__(self, session):
        # None once it is prepared.
        self.session = session
        self.label = self.gid = ""
        self.writes = {}
        self.marker = None
        self.has_failed = False


class SimulatedPostgres(Postgres):
    def __init__(self, server, **options):
        super().__init__("postgresql://simulated", **options)
        self._server = server

    async def _connect(self):
        session = _Session(self._server, asyncio.get_running_loop())
        await session.execute("connect")
        return session


class Server:
    def __init__(self, world, name):
        self.world = world
        self.name = name
        self.latency_s = world.spread(0.0001, 0.003)
        self.lock_timeout_s = world.spread(0.2, 5)
        self.is_up = True
        # The next statement that contains this loses its connection, and runs after this long.
        self.late = None
        # While its standby lags: the commits that it lacks. Every wait for it is then cancelled.
        self.unreplicated = None
        self.sessions = {}
        self.pids = itertools.count(1)
        # What is durable.
        self.rows = {}
        self.markers = {}
        self.prepared = {}
        self.store = None
        # By key: the transaction that holds it, and the sessions that wait.
        self.holders = {}
        self.queues = {}

    def __str__(self):
        return f"{self.name} server"

    def delay_s(self):
        return self.latency_s * (0.2 + self.world.random.random())

    def crash(self):
        self.is_up = False
        for session in list(self.sessions.values()):
            session.end()

    def end_transaction(self, transaction, commit):
        if commit:
            self.rows.update(transaction.writes)
            if transaction.marker:
                self.markers[transaction.marker] = None
        for key in [key for key, holder in self.holders.items() if holder is transaction]:
            del self.holders[key]
            if queue := self.queues.get(key):
                self.holders[key] = queue[0].transaction
                queue[0].stop_waiting()


class _Session:
    """Both ends of one connection. Requests run in order."""

    def __init__(self, server, process):
        self._server = server
        self._world = server.world
        self._process = process
        self._is_closed = self._has_ended = self._is_syncing = False
        self._requests = deque()
        self.pid = next(server.pids)
        self.transaction = None
        self.awaited_key = None
        server.sessions[self.pid] = self
        process.on_death.append(self.terminate)

    # The driver

    async def fetch(self, sql, *arguments):
        if step := re.search(r"PREPARE TRANSACTION|\w+ PREPARED|DELETE|UPDATE", sql):
            self._world.step(f"database: {step[0].lower()}", self._process)
        await halt_if_killed(self._process)
        if self._is_closed:
            raise SqlError("08003")
        future, server = self._process.create_future(), self._server
        delay_s = server.delay_s()
        if server.late and server.late[0] in sql:
            self._world.note(server, "loses a connection during {}", server.late[0])
            delay_s, server.late = server.late[1], None
            self._is_closed = self._is_syncing = True
            self._answer(future, None, SqlError("08006"))
        self._requests.append((sql, arguments, future))
        if len(self._requests) == 1:
            self._world.after(delay_s, self._serve)
        try:
            return await future
        except asyncio.CancelledError:
            self._world.after(server.delay_s(), self._give_up, future, "57014")
            raise

    execute = fetchval = fetch

    def add_log_listener(self, listener):
        self._warn = partial(listener, self, _STOPPED_WAITING)

    def get_server_pid(self):
        return self.pid

    def is_closed(self):
        return self._is_closed

    def terminate(self):
        """What is already on its way may still run."""
        self._is_closed = True
        self._world.after(self._server.delay_s(), self.end_soon)

    # The server

    def end_soon(self):
        """A backend finishes the write that it is syncing before it notices anything."""
        if not self._is_syncing:
            self.end()

    def end(self):
        if self._has_ended:
            return
        self._has_ended = True
        del self._server.sessions[self.pid]
        self._leave_queue()
        self._end_transaction(commit=False)
        while self._requests:
            self._is_closed = True
            self._answer(self._requests.popleft()[2], None, SqlError("57P01"))

    def stop_waiting(self):
        self._leave_queue()
        self._world.after(0, self._serve)

    def _leave_queue(self):
        key, self.awaited_key = self.awaited_key, None
        if key is not None:
            self._server.queues[key].remove(self)

    def _give_up(self, future, sqlstate):
        if self.awaited_key is not None and self._requests[0][2] is future:
            self._leave_queue()
            self._reply(None, SqlError(sqlstate))

    def _serve(self):
        if not self._requests or self.awaited_key is not None:
            return
        sql, arguments, future = self._requests[0]
        if self._has_ended or not self._server.is_up:
            self.end()
            self._is_closed = True
            if self._requests:
                self._reply(None, SqlError("08006"))
            return
        try:
            results = [self._run(" ".join(part.split()), *arguments) for part in sql.split(";")]
        except _Blocked:
            timeout_s = self._server.lock_timeout_s * self._world.random.uniform(0.75, 1)
            self._world.after(timeout_s, self._give_up, future, "55P03")
        except SqlError as error:
            self._reply(None, error)
        else:
            self._reply(results[-1], None)
        if self._is_syncing:
            self._is_syncing = False
            self.end()

    def _reply(self, result, error):
        if error is not None and self.transaction is not None:
            self.transaction.has_failed = True
        self._answer(self._requests.popleft()[2], result, error)
        if self._requests:
            self._world.after(self._server.delay_s(), self._serve)

    def _answer(self, future, result, error):
        def settle():
            if not future.done() and error is None:
                future.set_result(result)
            elif not future.done():
                future.set_exception(error)
                # Its task may be cancelled before it looks.
                future.exception()

        self._world.after(self._server.delay_s(), settle)

    def _run(self, sql, *arguments):
        if self.transaction and self.transaction.has_failed and sql not in ("ROLLBACK", "COMMIT"):
            raise SqlError("25P02")
        for pattern, action in _STATEMENTS:
            if match := pattern.match(sql):
                return action(self, *match.groups(), *arguments)
        return self._world.fail("no stray exception", f"The simulated server lacks: {sql}")

    # Statements

    def _await_standby(self):
        if self._server.unreplicated is not None:
            self._warn()

    def _begin(self):
        self.transaction = _Transaction(self)

    def _end_transaction(self, commit):
        transaction, self.transaction = self.transaction, None
        if transaction is not None:
            self._server.end_transaction(transaction, commit and not transaction.has_failed)

    def _read(self, key):
        server = self._server
        if server.holders.setdefault(key, self.transaction) is not self.transaction:
            server.queues.setdefault(key, []).append(self)
            self.awaited_key = key
            raise _Blocked
        return self.transaction.writes.get(key, server.rows.get(key))

    def _write(self, key, value):
        self._read(key)
        self.transaction.writes[key] = value

    def _prepare(self, gid):
        transaction, self.transaction = self.transaction, None
        transaction.session, transaction.gid = None, gid
        self._server.prepared[gid] = transaction
        self._await_standby()
        if self._is_syncing:
            self._world.count("fault: a prepare lands late")
        self._world.emit("database prepared", self._server, Gid.parse(gid).transaction_id)
        return "PREPARE TRANSACTION"

    def _finish(self, verb, gid):
        if (transaction := self._server.prepared.pop(gid, None)) is None:
            raise SqlError("42704")
        self._server.end_transaction(transaction, verb == "COMMIT")
        transaction_id = Gid.parse(gid).transaction_id
        if self._server.unreplicated is not None:
            self._server.unreplicated.add(transaction_id)
            self._world.count("fault: a commit stops waiting for its standby")
        self._await_standby()
        self._world.emit("database finished", self._server, transaction_id, verb == "COMMIT")

    def _terminate(self, label):
        for session in list(self._server.sessions.values()):
            if session.transaction and session.transaction.label == label:
                session.end_soon()

    def _activity(self):
        return [
            (session.pid, session.transaction.label, session._blocking_pids())
            for session in self._server.sessions.values()
            if session.transaction
        ]

    def _blocking_pids(self):
        holder = self._server.holders.get(self.awaited_key)
        return holder and [holder.session.pid if holder.session else 0]

    def _locks(self):
        server = self._server
        waiting = [session for session in server.sessions.values() if session.awaited_key]
        return [(s.pid, "rows", [server.holders[s.awaited_key].gid]) for s in waiting]

    def _enrol(self):
        if self._server.store is not None:
            raise SqlError("23505")
        self._server.store = {"position": 0, "log": ["", "", 0]}

    def _stores(self):
        store, name = self._server.store, self._server.name
        return [(1, name, name, store["position"], *store["log"])] if store else []

    def _bind(self, log_id, epoch_id, position, seen_id):
        store = self._server.store
        if store["log"][1] in (_text(seen_id), _text(epoch_id)):
            store["log"] = [_text(log_id), _text(epoch_id), int(position)]

    def _advance(self, steps, epoch_id, position):
        store = self._server.store
        store["position"] += int(steps)
        if store["log"][1] == _text(epoch_id):
            store["log"][2] = max(store["log"][2], int(position))

    def _forget(self, listed):
        for transaction_id in listed.split("', '"):
            self._server.markers.pop(transaction_id, None)


def _text(digits):
    return bytes.fromhex(digits).decode()


_HEX = r"convert_from\(decode\('(\w*)', 'hex'\), 'UTF8'\)"
_STATEMENTS = [
    (re.compile(pattern), action)
    for pattern, action in [
        ("BEGIN", _Session._begin),
        (re.escape(READ), _Session._read),
        (re.escape(WRITE), _Session._write),
        (
            "SET LOCAL application_name='(.*)'",
            lambda s, name: setattr(s.transaction, "label", name),
        ),
        ("connect|SET |RESET |SAVEPOINT|RELEASE|CLOSE|UNLISTEN", lambda s: None),
        ("SELECT (?:set_config|pg_advisory_unlock|name, |'pg_advisory|quote_ident)", lambda s: []),
        ("SELECT pg_backend_pid", lambda s: [(s.pid,)]),
        ("SELECT session_user", lambda s: [("role", "none", "read committed", "notice")]),
        ("SELECT pg_current_xact_id", lambda s: [(bool(s.transaction.writes),)]),
        (r"INSERT INTO \S+applied VALUES \('',", _Session._await_standby),
        (
            r"INSERT INTO \S+applied VALUES \('\w+', '(.*?)'",
            lambda s, id_: setattr(s.transaction, "marker", id_),
        ),
        ("PREPARE TRANSACTION '(.*)'", _Session._prepare),
        (r"(\w+) PREPARED '(.*)'", _Session._finish),
        ("COMMIT", partial(_Session._end_transaction, commit=True)),
        ("ROLLBACK", partial(_Session._end_transaction, commit=False)),
        ("SELECT gid FROM", lambda s: [(gid,) for gid in s._server.prepared]),
        ("SELECT transaction_id FROM", lambda s: [(id_,) for id_ in s._server.markers]),
        ("SELECT 1 FROM .* = '(.*)'", lambda s, id_: [(1,)] * (id_ in s._server.markers)),
        (r"DELETE .* IN \('(.*)'\)", _Session._forget),
        ("SELECT pg_terminate_backend.* = '(.*)'", _Session._terminate),
        ("SELECT pid, application_name", _Session._activity),
        ("WITH locks", _Session._locks),
        (r"SELECT \(SELECT oid", lambda s: [("1", "public", "role", "none", "public")]),
        (
            r"SELECT current_setting\('server_version_num",
            lambda s: [(150000, 100, False, "off", "")],
        ),
        (r"INSERT INTO \S+stores", _Session._enrol),
        ("SELECT version, name", _Session._stores),
        (
            rf"UPDATE .* log_id = {_HEX}, epoch_id = {_HEX}, log_position = (\d+).*IN \({_HEX}",
            _Session._bind,
        ),
        (rf"UPDATE .* store_position \+ (\d+).*?{_HEX} THEN .*?, (\d+)\)", _Session._advance),
    ]
]
