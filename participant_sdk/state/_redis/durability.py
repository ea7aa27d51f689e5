"""Whether a Redis server keeps every write that it acknowledges."""

from collections.abc import Mapping

REQUIRED = {
    "appendonly": "yes",
    "appendfsync": "always",
    # With "yes", nothing is synced while the server saves or rewrites its files.
    "no-appendfsync-on-rewrite": "no",
    "maxmemory-policy": "noeviction",
}


def settings_in(info: Mapping[str, str]) -> dict[str, str]:
    """Those that INFO gives away, even where CONFIG is hidden."""
    shown = {
        "appendonly": {"0": "no", "1": "yes"}.get(info.get("aof_enabled", "")),
        "maxmemory-policy": info.get("maxmemory_policy"),
    }
    return {name: value for name, value in shown.items() if value}


def objection(settings: Mapping[str, str], is_vouched_for: bool) -> str:
    """The cause and the fix, or nothing."""
    if wrong := [name for name, value in settings.items() if value != REQUIRED[name]]:
        return (
            "the server can lose acknowledged writes, as it has "
            f"{', '.join(f'{name} {settings[name]}' for name in wrong)}. Run CONFIG SET for "
            f"{', '.join(f'`{name} {REQUIRED[name]}`' for name in wrong)}, and put the same "
            "in redis.conf"
        )
    if (hidden := [name for name in REQUIRED if name not in settings]) and not is_vouched_for:
        return (
            "the server hides its settings, so it may lose acknowledged writes. Allow this user "
            f"CONFIG GET. Or make sure of {', '.join(f'`{n} {REQUIRED[n]}`' for n in hidden)} "
            "yourself, and add ?durable=yes to the URL"
        )
    return ""


def is_writing_first_file(info: Mapping[str, str]) -> bool:
    """After CONFIG SET appendonly yes, nothing is durable until that is done."""
    is_busy = "1" in (info.get("aof_rewrite_in_progress"), info.get("aof_rewrite_scheduled"))
    return is_busy and info.get("aof_base_size") == "0"
