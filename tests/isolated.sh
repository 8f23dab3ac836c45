#!/bin/sh
# Runs a command in a network namespace that has only loopback, where the system allows one.
# Google's client libraries look for a metadata server by default; in here they can reach nothing but the tests' fakes.
export NO_GCE_CHECK=True TPU_SKIP_MDS_QUERY=1
for flags in -n -rn; do
    if unshare "$flags" ip link set lo up 2>/dev/null; then
        exec unshare "$flags" sh -c 'ip link set lo up && exec "$@"' sh "$@"
    fi
done
exec "$@"
