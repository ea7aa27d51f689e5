import asyncio
import re
import subprocess
import sys

from tests.support.paths import ROOT

MODELS = """
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

class Base(DeclarativeBase):
    id: Mapped[int] = mapped_column(primary_key=True)

class Order(Base):
    __tablename__ = "orders"
    item: Mapped[str]

class Invoice(Base):
    __tablename__ = "invoices"
    cents: Mapped[int]
"""


async def test_the_readmes_program_writes_both_rows_or_neither(
    libpq_variables, postgres_server, world, tmp_path
):
    query = postgres_server.query
    query("create database orders", "create database billing")
    query("create table orders (id serial, item text)", database="orders")
    # The second run fails only as it commits.
    query(
        "create table invoices (id serial, cents int unique initially deferred)", database="billing"
    )
    (tmp_path / "models.py").write_text(MODELS)
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    place = {"cwd": tmp_path, "env": libpq_variables | {"TXCOORD_ADDRESS": world.address}}
    for code in (0, 1):
        command = [sys.executable, "-c", program]
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, **place)
        assert done.returncode == code, done.stderr
        assert query("select item from orders", database="orders") == [("lamp",)]
        assert query("select cents from invoices", database="billing") == [(900,)]
    assert b"TransactionAborted" in done.stderr
