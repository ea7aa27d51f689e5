"""A throwaway RabbitMQ."""

import signal
from typing import ClassVar

import amqp

from throwaway.server import Service, free_port

# Erlang would start its port mapper, epmd, as a daemon that outlives the broker. So the script runs
# one itself. It leads a process group of its own, which is all that `kill 0` reaches.
_SCRIPT = """
trap 'kill -KILL 0' TERM EXIT
# Debian's command of this name, in /usr/sbin, would switch to the system's own broker.
export PATH="/usr/lib/rabbitmq/bin:$PATH" HOME="$PWD"
export ERL_EPMD_ADDRESS=127.0.0.1 ERL_EPMD_PORT=$1 RABBITMQ_DIST_PORT=$2
export RABBITMQ_NODENAME=throwaway@localhost RABBITMQ_LOGS=- RABBITMQ_LOG_BASE="$PWD"
export RABBITMQ_CONFIG_FILE="$PWD/rabbitmq.conf" RABBITMQ_CONF_ENV_FILE="$PWD/none"
export RABBITMQ_ADVANCED_CONFIG_FILE="$PWD/none.config" RABBITMQ_MNESIA_BASE="$PWD/data"
export RABBITMQ_ENABLED_PLUGINS_FILE="$PWD/plugins"
export RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS="+S 1 +sbwt none +sbwtdcpu none +sbwtdio none
    -start_epmd false -kernel inet_dist_use_interface {127,0,0,1}"
epmd &
rabbitmq-server &
wait $!
"""


class RabbitMQ(Service):
    """Keywords are lines of rabbitmq.conf. It takes several seconds to start."""

    programs = ("rabbitmq-server",)
    package = "rabbitmq-server"
    scheme = "amqp"
    user = "throwaway"
    _defaults: ClassVar[dict[str, object]] = {}
    _connection_error = OSError
    _clean_stop = _quick_stop = signal.SIGTERM

    @property
    def url(self) -> str:
        return f"amqp://{self.user}:{self.password}@127.0.0.1:{self.port}/"

    def _log_in(self) -> None:
        with amqp.Connection(f"127.0.0.1:{self.port}", self.user, self.password):
            pass

    def _prepare_install(self) -> list[str]:
        (self.folder / "plugins").write_text("[].\n")
        return ["true"]

    def _command(self) -> list[str]:
        settings = {
            "listeners.tcp.1": f"127.0.0.1:{self.port}",
            "default_user": self.user,
            "default_pass": self.password,
            **self.settings,
        }
        lines = [f"{name} = {value}\n" for name, value in settings.items()]
        (self.folder / "rabbitmq.conf").write_text("".join(lines))
        return ["sh", "-c", _SCRIPT, "sh", str(free_port()), str(free_port())]
