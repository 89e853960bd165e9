"""The bundled servers, which `--with NAME` adds. Each is imported only when it is asked for.

A module offers `make_server(cwd, environ, confined, emit)`. If its server has `aclose()`, the host
awaits that at the end. If it has `readable`, the model may read in those folders unasked.
"""
