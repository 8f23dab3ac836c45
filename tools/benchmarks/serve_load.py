"""Starts tools/serve.py on loopback and keeps clients busy with it, watching its errors and its memory.

python tools/benchmarks/serve_load.py --export_dir=run/export --image=rose.jpg
"""

import argparse
import base64
import collections
import http.client
import json
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

_SAMPLES = 6


def _client(port: int, body: str, end: float) -> list[tuple[object, float]]:
    connection, results = http.client.HTTPConnection("127.0.0.1", port), list[tuple[object, float]]()
    while (started := time.monotonic()) < end:
        try:
            connection.request("POST", "/v1/models/resnet:predict", body)
            reply = connection.getresponse()
            reply.read()
            results.append((reply.status, time.monotonic() - started))
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            results.append((type(error).__name__, time.monotonic() - started))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag is the server's.")
    parser.add_argument("--image", required=True)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=60)
    flags, others = parser.parse_known_args()
    with open(flags.image, "rb") as file:
        body = json.dumps({"instances": [{"b64": base64.b64encode(file.read()).decode()}]})
    script = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "serve.py")
    with subprocess.Popen([sys.executable, script, "--port=0", *others], stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(iter(server.stdout or ()), "") or sys.exit("The server did not start.")
            port, end, memory = int(address.rpartition(":")[2].strip("/\n")), time.monotonic() + flags.seconds, []
            with ThreadPoolExecutor(flags.clients) as pool:
                clients = [pool.submit(_client, port, body, end) for _ in range(flags.clients)]
                for _ in range(_SAMPLES):
                    time.sleep(flags.seconds / _SAMPLES)
                    memory.append(f"{psutil.Process(server.pid).memory_info().rss / 1e6:,.0f}")
        finally:
            server.terminate()
    statuses, seconds = zip(*(result for client in clients for result in client.result()), strict=True)
    print(f"replies by status: {dict(collections.Counter(statuses))}; {len(statuses) / flags.seconds:.1f} a second")
    print(f"latency: median {statistics.median(seconds):.2f} s, most {max(seconds):.2f} s")
    print(f"memory in MB, every {flags.seconds / _SAMPLES:g} s: {' '.join(memory)}")


if __name__ == "__main__":
    main()
