"""The tables of jobs, and the way to them, on SQLite and on PostgreSQL."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer
from dbos import error as dbos_errors
from sqlalchemy.exc import ArgumentError, DBAPIError

from typedefs import Json, SetupError

T = TypeVar("T")

FORMAT = 1  # of the tables and of a job's folder
APPLICATION = "mini-agent"
# DBOS's default comes from the code, and would strand the queued jobs at each upgrade.
APPLICATION_VERSION = f"jobs-{FORMAT}"
QUEUE, DELIVERY = "jobs", "deliver_job"
CONNECTIONS = 6
OPENING_SECONDS = 15  # a database that was started at the same moment may need a while
SUBMISSION_LOCK = 0x6A6F6273  # any number that other users of the database are unlikely to take


class Unavailable(Exception):
    """The database did not answer. What was asked of it may or may not have been done."""


class JsonText(sa.TypeDecorator[Any]):
    """As ASCII text, since PostgreSQL's own types refuse a NUL and half a surrogate."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> str:
        return json.dumps(value)

    def process_result_value(self, value: Any, dialect: sa.Dialect) -> Any:
        return None if value is None else json.loads(value)


metadata = sa.MetaData()
formats = sa.Table("mini_agent_format", metadata, sa.Column("version", sa.Integer))
jobs = sa.Table(  # `Job` says what the columns mean
    "mini_agent_jobs",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("key", sa.Text),
    sa.Column("title", JsonText),
    sa.Column("request", JsonText),
    sa.Column("options", JsonText),
    sa.Column("status", sa.Text, nullable=False, index=True),
    sa.Column("created", sa.Double),
    sa.Column("ended", sa.Double, index=True),
    sa.Column("deliveries", sa.Integer),
    sa.Column("attempts", sa.Integer),
    sa.Column("losses", sa.Integer),
    sa.Column("holder", sa.Text),
    sa.Column("lease_ends", sa.Double),
    sa.Column("is_cancelled", sa.Boolean),
    sa.Column("events", sa.Integer),
    sa.Column("progress", JsonText),
    sa.Column("questions", JsonText),
    sa.Column("outcome", JsonText),
    sa.Column("patch", sa.Text),
    sa.UniqueConstraint("owner", "key"),
)
events = sa.Table(
    "mini_agent_job_events",
    metadata,
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("data", sa.Text),
)


class Database:
    """Making one blocks: it checks the stored form, and makes the tables if there are none."""

    def __init__(self, url: str | None, folder: Path, lease_seconds: float) -> None:
        self._url = _checked(url or f"sqlite:///{folder / 'jobs.sqlite'}")
        self.url = self._url.render_as_string(hide_password=False)
        self.is_sqlite = self._url.get_backend_name() == "sqlite"
        self.engine_options = _engine_options(self.is_sqlite, lease_seconds)
        self._engine = sa.create_engine(self._url, pool_size=CONNECTIONS, **self.engine_options)
        # Its own threads, so that no other work can hold up the renewal of a lease.
        self._threads = ThreadPoolExecutor(CONNECTIONS, "jobs-database")
        self._open()
        self.queue = DBOSClient(
            system_database_engine=self._engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def _open(self) -> None:
        deadline = time.monotonic() + (0 if self.is_sqlite else OPENING_SECONDS)
        while True:
            try:
                self._prepare()
                return
            except (DBAPIError, dbos_errors.DBOSException) as error:
                if time.monotonic() >= deadline:
                    cause = f"Cannot open {self._url.set(query={})}: {_cause(error)}"
                    raise SetupError(f"{cause}. Start it, or give another --database.") from None
                time.sleep(0.5)

    def _prepare(self) -> None:
        with self._engine.begin() as connection:
            self._lock(connection)
            self.take_turns(connection)
            if not sa.inspect(connection).has_table(formats.name):
                metadata.create_all(connection)
                connection.execute(formats.insert().values(version=FORMAT))
            if (found := connection.scalar(sa.select(formats.c.version))) != FORMAT:
                raise SetupError(
                    f"The jobs in {self._url.set(query={})} are stored in form {found}, and this "
                    f"release reads form {FORMAT}. Upgrade mini-agent, or give another --database."
                )
        if self.is_sqlite:
            with self._engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
        logging.getLogger("dbos").setLevel(logging.ERROR)
        DBOS.migrate(self.url)

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        def transaction() -> T:
            with self._engine.begin() as connection:
                return work(connection)

        return await self.call(transaction)

    async def write(self, work: Callable[[sa.Connection], T]) -> T:
        """All or nothing. Rows that it selects for update stay as they are until it ends."""

        def locked(connection: sa.Connection) -> T:
            self._lock(connection)
            return work(connection)

        return await self.read(locked)

    async def call(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except DBAPIError as error:
            raise Unavailable(_cause(error)) from error

    def _lock(self, connection: sa.Connection) -> None:
        if self.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    def take_turns(self, connection: sa.Connection) -> None:
        """For a write that depends on rows being absent. SQLite has one writer anyway."""
        if not self.is_sqlite:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(SUBMISSION_LOCK)))

    def now(self, connection: sa.Connection) -> float:
        """By the database's clock, which is the only one that all machines share."""
        if self.is_sqlite:
            return time.time()
        return float(connection.scalar(sa.text("SELECT extract(epoch FROM clock_timestamp())")))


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
