"""Servers for the tests: in a thread, or as the command in a process of its own. All listen on loopback."""

import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx

from swift import RolloutArguments
from swift.infer_engine.user_key import read_user_key
from swift.server.guard import listen
from swift.server.serve import build_server


@contextmanager
def in_thread(model, takes_weights=True, **flags):
    """Yields its URL."""
    with listen("127.0.0.1", 0) as listener:
        server = build_server(
            RolloutArguments(model=model, infer_backend="transformers", **flags), takes_weights, listener
        )
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def get_auth_headers():
    return {"Authorization": f"Bearer {read_user_key()}"}


def create_client(url):
    return httpx.Client(base_url=url, headers=get_auth_headers(), trust_env=False, timeout=60)


def build_body(request_count, max_new_tokens):
    """A /generate/ body with no stop ids, so that each completion has `max_new_tokens`."""
    requests = [{"prompt": 0, "max_new_tokens": max_new_tokens, "seed": seed} for seed in range(request_count)]
    return {"prompts": [[3, 4, 5]], "requests": requests}


def command(name, flags):
    values = {flag: value if isinstance(value, list) else [value] for flag, value in flags.items()}
    return [sys.executable, "-m", "swift.cli", name, *(str(w) for flag, v in values.items() for w in (f"--{flag}", *v))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def in_process(words, log_path, ready=r"Serving .* port (\d+)"):
    """Yields the process and its URL, once its log says that it is ready."""
    with open(log_path, "w") as log:
        process = subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | {"PYTHONUNBUFFERED": "1"})
    try:
        deadline = time.monotonic() + 600
        while not (found := re.search(ready, log_path.read_text())):
            assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()[-4000:]
            time.sleep(0.2)
        yield process, f"http://127.0.0.1:{found[1]}"
    finally:
        process.terminate()
        process.wait(60)
