"""Prints what TensorBoard's profile tab shows of a model folder's newest trace. It runs in xprof's environment."""

import gzip
import json
import sys
import time
import urllib.request

from tensorboard import program

board = program.TensorBoard()
board.configure(logdir=sys.argv[1], host="127.0.0.1", port=0, load_fast="false")
root = board.launch() + "data/plugin/profile/"


def get(route):
    reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(root + route)
    data = reply.read()
    return gzip.decompress(data) if reply.headers["Content-Encoding"] == "gzip" else data


time.sleep(2)
run = max(run for run in json.loads(get("runs")) if "step-" in run)
host = json.loads(get(f"hosts?run={run}&tag=trace_viewer@"))[-1]["hostname"]
print(get(f"data?run={run}&tag=trace_viewer@&host={host}&resolution=8000").decode())
