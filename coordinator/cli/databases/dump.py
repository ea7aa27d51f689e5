"""`txcoord dump`: the databases and the log, all as they were during one hold (rule 26)."""

import contextlib
import hashlib
import json
import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import click

from coordinator.cli.backup import copy_log
from coordinator.cli.databases import pg_dump
from coordinator.cli.databases.connection import Database
from coordinator.cli.databases.dump_source import Source
from coordinator.cli.databases.pg_dump import PgDump
from coordinator.cli.remote import ask
from coordinator.cli.text import safe
from coordinator.log.sqlite import FILE_NAME
from txcoord.storage.sqlite_copy import CopyFailed, new_file
from txcoord.v1.coordinator_pb2 import AbortRequest, CommitRequest, SnapshotRequest
from txcoord.v1.monitor_pb2 import GetStatusRequest
from txcoord.v1.operator_pb2 import ListParticipantsRequest, ReconcileRequest
from txcoord.v1.participant_pb2 import Hello

MANIFEST = "manifest.json"
_MANIFEST_VERSION = 1
_ATTEMPTS = 4
_RETRY_S = 0.5
# Less than `ask` waits, so that the coordinator gets to say who is in the way.
_TIMEOUT_MS = 3_000
_POLL_S = 0.02
_PROGRESS_S = 2.0


def write_dump(folder: Path, urls: Sequence[str], address: str) -> None:
    try:
        if folder.exists() and any(folder.iterdir()):
            raise click.ClickException(f"{folder} is not empty. Choose a new folder.")
        with contextlib.ExitStack() as stack:
            sources = [Source(stack.enter_context(Database(url)), url) for url in urls]
            Dump(folder, sources, address).run()
    except CopyFailed as error:
        raise click.ClickException(str(error)) from None
    except OSError as error:
        raise click.ClickException(f"Cannot write {folder}: {error.strerror}.") from None


class Dump:
    def __init__(self, folder: Path, sources: Sequence[Source], address: str) -> None:
        self._folder, self._sources, self._address = folder, sources, address
        self._ask = partial(ask, address)
        version = pg_dump.installed_version()
        for source in sources:
            source.check_server(version)
        status = self._ask("GetStatus", GetStatusRequest())
        self._log_id, self._is_log_a_file = status.log_id, not status.HasField("leadership")
        for source in sources:
            source.identify(status.log_id, partial(self._ask, "Reconcile"))
        self._stores = [store for source in sources for store in source.stores]
        self._names = [store.name for store in self._stores]
        if not self._names:
            raise click.ClickException("That is only the log. Add the participants' databases.")
        if len(set(self._names)) < len(self._names) or sum(s.has_log for s in sources) > 1:
            raise click.ClickException("Two URLs lead to one database, or to copies of it.")
        self._files = dict(zip(_file_names(sources), sources, strict=True))
        self._is_abandoned = threading.Event()

    def run(self) -> None:
        listed = self._ask("ListParticipants", ListParticipantsRequest()).participants
        left_out = [p.name for p in listed if p.name not in self._names and not p.retired]
        log_file = next((name for name, source in self._files.items() if source.has_log), None)
        log_file = FILE_NAME if self._is_log_a_file else log_file
        with _whole(self._folder, [*self._files, *[FILE_NAME] * self._is_log_a_file]) as parts:
            with ThreadPoolExecutor(1) as thread:
                try:
                    copying = self._cut(thread, parts)
                    taken = datetime.now(UTC).isoformat(timespec="seconds")
                    self._dump_databases(parts, copying)
                finally:
                    self._is_abandoned.set()
            manifest = {
                "version": _MANIFEST_VERSION,
                "taken": taken,
                "log": {"id": self._log_id, "file": log_file},
                "databases": [_described(name, source) for name, source in self._files.items()],
                "left_out": left_out,
                "files": {
                    name: _measured(part) for name, part in parts.items() if name != MANIFEST
                },
            }
            parts[MANIFEST].write_text(json.dumps(manifest, indent=2) + "\n")
        click.echo(f"Wrote {self._folder}, as of {taken}.")
        if left_out:
            click.echo(safe(f"It lacks these participants: {', '.join(left_out)}."))
        if log_file is None:
            click.echo("It lacks the log. To include that, add the URL of the daemon's --log.")

    def _cut(self, thread: ThreadPoolExecutor, parts: dict[str, Path]) -> Future[None] | None:
        """Returns the copying of a SQLite log, which goes on."""
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(click.ClickException):
                return self._try_cut(thread, parts)
            self._is_abandoned.set()
            thread.submit(self._is_abandoned.clear).result()
            time.sleep(_RETRY_S)
        return self._try_cut(thread, parts)

    def _try_cut(self, thread: ThreadPoolExecutor, parts: dict[str, Path]) -> Future[None] | None:
        prepared = [t for source in self._sources for t in source.begin()]
        request = SnapshotRequest(participants=self._names, by_caller=True, prepared=prepared)
        request.begin.options.timeout_ms = _TIMEOUT_MS
        hold = self._ask("Snapshot", request).transaction_id
        try:
            if not self._is_log_a_file:
                self._flush_log()
            for source in self._sources:
                source.export()
            copying = self._copy_log(thread, parts[FILE_NAME]) if self._is_log_a_file else None
        except click.ClickException:
            self._ask("Abort", AbortRequest(transaction_id=hold))
            raise
        self._ask("Commit", CommitRequest(transaction_id=hold))
        return copying

    def _flush_log(self) -> None:
        """Acknowledgements are written lazily, and a log without them would ask for markers."""
        # On a shared log, even a dry run is answered only after a write.
        store = Hello(name=self._stores[0].name, store_id=self._stores[0].store_id)
        self._ask("Reconcile", ReconcileRequest(store=store, dry_run=True))

    def _copy_log(self, thread: ThreadPoolExecutor, part: Path) -> Future[None]:
        """Returns once the copy's moment is fixed."""
        has_begun, context = threading.Event(), click.get_current_context()

        def on_chunk() -> None:
            has_begun.set()
            if self._is_abandoned.is_set():
                raise click.Abort

        def copy() -> None:
            with context.scope(cleanup=False):
                copy_log(self._address, part, on_chunk)

        copying = thread.submit(copy)
        copying.add_done_callback(lambda _: has_begun.set())
        has_begun.wait()
        if copying.done():
            copying.result()
        return copying

    def _dump_databases(self, parts: dict[str, Path], copying: Future[None] | None) -> None:
        with contextlib.ExitStack() as stack:
            running = {
                name: stack.enter_context(PgDump(s.url, s.role, s.snapshot, parts[name]))
                for name, s in self._files.items()
            }
            shown_s = time.monotonic()
            while running:
                time.sleep(_POLL_S)
                if is_due := time.monotonic() > shown_s + _PROGRESS_S:
                    shown_s = time.monotonic()
                for name, run in list(running.items()):
                    source = self._files[name]
                    is_done = run.is_done(source.title)
                    if source.snapshot and (is_done or run.tables_begun):
                        source.let_go()
                    if is_done:
                        del running[name]
                    if is_done or is_due:
                        at = f"table {run.tables_begun:,} of about {source.table_count:,}"
                        size = f"{parts[name].stat().st_size / (1 << 20):,.1f} MiB"
                        click.echo(f"{name}: {'done' if is_done else at}, {size}", err=True)
                if copying is not None and copying.done():
                    copying.result()
        if copying is not None:
            copying.result()


@contextlib.contextmanager
def _whole(folder: Path, names: Sequence[str]) -> Iterator[dict[str, Path]]:
    """Private files that get their names only if all is well, and the manifest last."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.chmod(0o700)
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(new_file(folder / name)) for name in (MANIFEST, *names)}


def _file_names(sources: Sequence[Source]) -> list[str]:
    names: list[str] = []
    for number, source in enumerate(sources, 1):
        stem = min((store.name for store in source.stores), default="log")
        name = re.sub(r"[^a-z0-9_-]", "_", stem.lower())[:60].lstrip("-") or "_"
        names.append(f"{name}.{number}.dump" if f"{name}.dump" in names else f"{name}.dump")
    return names


def _described(name: str, source: Source) -> dict[str, object]:
    return {
        "file": name,
        "url": source.title,
        "postgresql": source.version,
        "participants": [{"name": s.name, "store_id": s.store_id} for s in source.stores],
    }


def _measured(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {"size_bytes": path.stat().st_size, "sha256": digest}
