"""A made-up release, in which one kind of format has a second migration.

As a program: next_release KIND SQL ARGUMENTS... runs the command line of that release.
"""

import runpy
import sys

from txcoord.storage.formats import Format


def migrations_with(kind, sql):
    """To set as `Format.migrations`. `kind` is the name of the formats' class."""
    return property(
        lambda format: vars(format)["migrations"] + (sql,) * (type(format).__name__ == kind),
        lambda format, migrations: vars(format).update(migrations=migrations),
    )


def program(kind, sql):
    return (sys.executable, "-m", __name__, kind, sql)


if __name__ == "__main__":
    Format.migrations = migrations_with(sys.argv.pop(1), sys.argv.pop(1))
    runpy.run_module("coordinator", run_name="__main__")
