"""Read-only SQL, on the SQLite file or the mysql:// address in the variable DATABASE."""

import os
import re
import sqlite3
from urllib.parse import quote, unquote, urlsplit

from mcp.server.mcpserver import MCPServer
from mcp.types import ToolAnnotations

server, address = MCPServer("sql"), os.environ.get("DATABASE", "")
if (url := urlsplit(address)).scheme == "mysql":
    from pymysql import connect

    user, password = unquote(url.username or ""), unquote(url.password or "")
    login = {"host": url.hostname, "user": user, "password": password}
    database = connect(port=url.port or 3306, database=url.path[1:], autocommit=True, **login)
    (grants := database.cursor()).execute("SHOW GRANTS")
    if not all(re.match("GRANT (USAGE|SELECT) ON", grant) for (grant,) in grants):
        raise SystemExit("This account may write. Use one that has only SELECT.")
elif os.path.isfile(address):
    database = sqlite3.connect(f"file:{quote(address)}?mode=ro", uri=True)
    database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # or ATTACH and VACUUM could make files
else:
    raise SystemExit("Set DATABASE to an SQLite file that exists, or to a mysql:// address.")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def query(sql: str) -> str:
    """Run one SQL statement that only reads. Gives the columns' names and the first 200 rows."""
    try:
        (cursor := database.cursor()).execute(sql)
        names = [column[0] for column in cursor.description or ()]
        return "\n".join(map(str, [names, *cursor.fetchmany(200)]))
    except database.Error as error:
        return f"The database refused: {error}"


server.run()
