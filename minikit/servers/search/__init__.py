"""The `search` server: ranked passages of a project's code and documents."""

from minikit.servers.search.server import SearchServer

make_server = SearchServer
