"""`lockstep serve RUN`"""

import argparse
import socket
from pathlib import Path

from framework.cli.generation_keys import generation_keys
from framework.errors import ConfigError
from framework.utils.console import log, screen_output
from framework.utils.imports import heavy_imports, require


def run(options: argparse.Namespace) -> None:
    for library in ("fastapi", "uvicorn", "python_multipart"):
        require(library)
    with heavy_imports():
        from framework.inference.model import load_model
        from framework.inference.server.app import create_app
        from framework.inference.server.connections import server_for
        from framework.inference.server.limits import Limits

    model = load_model(
        options.run, device=options.device, trust=options.trust, user_dir=options.user_dir, base=options.base
    )
    limits = Limits(options.max_mb, options.max_tokens, options.max_connections, options.timeout)
    app = create_app(
        model, options.batch_size, limits, generation_keys(options.overrides), Path(options.run).resolve().name
    )
    with screen_output(is_main_process=True), _listen(options.host, options.port) as listener:
        host = f"[{options.host}]" if ":" in options.host else options.host
        routes = "/predict, /v1/chat/completions" if model.generation else "/predict"
        log.info(f"Serving at http://{host}:{listener.getsockname()[1]}: {routes}, /health and /docs. Ctrl-C stops it.")
        server_for(app, limits).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error}. Name another --port or --host.") from None
    # asyncio sets this only on a socket that it made. Without it, each answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
