"""The daemon's own log lines, on stderr."""

import contextlib
import logging
import os
import sys

import structlog

LEVELS = ("debug", "info", "warning", "error")


class _Stderr:
    """Drops a line that cannot be written: a full disk or a closed pipe must not stop commits."""

    def msg(self, line: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(f"{line}\n")

    debug = info = warning = error = critical = msg


class _FromLibraries(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = logging.ERROR if record.levelno >= logging.ERROR else logging.WARNING
        structlog.get_logger().log(level, self.format(record), library=record.name)


def configure(log_format: str, log_level: str) -> None:
    """Call it before the first use of gRPC."""
    is_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(),
                repr_native_str=True,
                # The default would print local variables, and so arguments and tokens.
                exception_formatter=structlog.dev.plain_traceback,
            )
            if is_text
            else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(getattr(logging, log_level.upper())),
        logger_factory=lambda *_: _Stderr(),
    )
    # Below a warning, a library may quote the data that passes through it.
    logging.basicConfig(level=logging.WARNING, format="%(message)s", handlers=[_FromLibraries()])
    logging.captureWarnings(True)
    if not is_text:
        # gRPC's core writes plain text to stderr by itself, as for each failed handshake.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
