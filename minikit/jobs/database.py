"""Opens the jobs' database, on SQLite or PostgreSQL, and runs transactions off the event loop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer
from dbos import error as dbos_errors
from sqlalchemy.exc import ArgumentError, DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from minikit.jobs.record import Table
from typedefs import Json, SetupError

T = TypeVar("T")

FORMAT = 1  # of the tables and of a job's folder
FORMATS = sa.Table("mini_agent_format", Table.metadata, sa.Column("version", sa.Integer))
APPLICATION = "mini-agent"
CONNECTIONS = 6
OPENING_SECONDS = 15  # A database that was started at the same moment may need a while.
RETRY_SECONDS = 0.25
INSERT_LOCK = 0x6A6F6273  # any number that other users of the database are unlikely to take


class Unavailable(Exception):
    """The database did not answer. What was asked of it may or may not have been done."""


class Database:
    """Making one blocks: it checks the stored form, and makes the tables if there are none."""

    def __init__(self, url: str | None, folder: Path, lease_seconds: float) -> None:
        parsed = _checked(url or f"sqlite:///{folder / 'jobs.sqlite'}")
        self.url = parsed.render_as_string(hide_password=False)
        self._name = str(parsed.set(query={}))  # with no password
        self._is_sqlite = parsed.get_backend_name() == "sqlite"
        self.engine_options = _engine_options(self._is_sqlite, lease_seconds)
        self._engine = sa.create_engine(parsed, pool_size=CONNECTIONS, **self.engine_options)
        self._sessions = sessionmaker(self._engine, expire_on_commit=False)
        # It has its own threads, so that no other work can hold up the renewal of a lease.
        self._threads = ThreadPoolExecutor(CONNECTIONS, "jobs-database")
        self._open()
        self.queue = DBOSClient(
            system_database_engine=self._engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def _open(self) -> None:
        deadline = time.monotonic() + (0 if self._is_sqlite else OPENING_SECONDS)
        logging.getLogger("dbos").setLevel(logging.ERROR)
        while True:
            try:
                self._transact(self._make_tables, writes=True)
                if self._is_sqlite:
                    with self._engine.connect() as connection:
                        connection.exec_driver_sql("PRAGMA journal_mode=WAL")
                DBOS.migrate(self.url)
                return
            except (DBAPIError, dbos_errors.DBOSException) as error:
                if time.monotonic() >= deadline:
                    cause = f"Cannot open {self._name}: {_cause(error)}"
                    raise SetupError(f"{cause}. Start it, or give another --database.") from None
                time.sleep(RETRY_SECONDS)

    def _make_tables(self, session: Session) -> None:
        self.lock_inserts(session)
        if not sa.inspect(session.connection()).has_table(FORMATS.name):
            Table.metadata.create_all(session.connection())
            session.execute(FORMATS.insert().values(version=FORMAT))
        if (found := session.scalar(sa.select(FORMATS.c.version))) != FORMAT:
            raise SetupError(
                f"The jobs in {self._name} are stored in form {found}, and this "
                f"release reads form {FORMAT}. Upgrade mini-agent, or give another --database."
            )

    async def select(self, query: sa.Select[T]) -> Sequence[T]:
        return await self.run(lambda session: session.scalars(query).all())

    async def run(self, work: Callable[[Session], T], *, writes: bool = False) -> T:
        """It is all or nothing. With `writes`, the rows that it selects for update are locked."""
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(self._threads, self._transact, work, writes)
        except DBAPIError as error:
            raise Unavailable(_cause(error)) from error

    def _transact(self, work: Callable[[Session], T], writes: bool) -> T:
        with self._sessions.begin() as session:
            if writes and self._is_sqlite:
                session.connection().exec_driver_sql("BEGIN IMMEDIATE")
            return work(session)

    def lock_inserts(self, session: Session) -> None:
        """A write needs this if it depends on rows being absent. SQLite has one writer anyway."""
        if not self._is_sqlite:
            session.execute(sa.select(sa.func.pg_advisory_xact_lock(INSERT_LOCK)))

    def now(self, session: Session) -> float:
        """The database's clock is the only one that all machines share."""
        if self._is_sqlite:
            return time.time()
        return float(session.scalar(sa.text("SELECT extract(epoch FROM clock_timestamp())")))


async def retry_through_outage(work: Callable[[], Awaitable[T]]) -> T:
    """The work must do no harm if it is done twice."""
    while True:
        try:
            return await work()
        except Unavailable:
            await asyncio.sleep(RETRY_SECONDS)


def _checked(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        # In a database with the encoding SQL_ASCII, text would otherwise come back as bytes.
        url = url.update_query_dict({"client_encoding": "utf8"})
        return url.set(drivername="postgresql+psycopg")
    if url.drivername == "sqlite" and url.database and url.database != ":memory:":
        return url
    raise SetupError("--database takes postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH.")


def _engine_options(is_sqlite: bool, lease_seconds: float) -> Json:
    if is_sqlite:
        return {"connect_args": {"timeout": 30}}
    # A frozen process must not keep its locks, and a cut cable must not hang a thread for long.
    idle = f"-c idle_in_transaction_session_timeout={int(lease_seconds * 1000)}"
    timeouts = {"connect_timeout": 5, "tcp_user_timeout": 10_000, "keepalives_idle": 5}
    return {"pool_pre_ping": True, "connect_args": {"options": idle, **timeouts}}


def _cause(error: Exception) -> str:
    return str(getattr(error, "orig", error)).strip().partition("\n")[0]
