#!/usr/bin/env bash
# Unpacks the GPU check beside this script and runs it. Arguments go to `python -m gpu_check`.
set -euo pipefail
cd "$(dirname "$0")"
python=${PYTHON:-python3}

if ! sha256sum --check --quiet SHA256SUMS; then
    echo "Those parts of the pack are missing or damaged. Upload them to $PWD again." >&2
    exit 2
fi
unpack() { cat $(grep --only-matching "$1.*" SHA256SUMS) | tar --extract --gzip --no-same-owner; }

# The libraries are unpacked once, since a second run is usually for a change to Coda alone.
unset PYTHONDONTWRITEBYTECODE
libraries=$(grep libraries SHA256SUMS)
if [ "$libraries" != "$(cat site/.unpacked 2> /dev/null)" ]; then
    rm -rf site
    unpack libraries.tar.gz
    echo "$libraries" > site/.unpacked
fi
rm -rf coda shared site/coda site/coda_serve-*
unpack coda.tar.gz

export PYTHONPATH="$PWD/coda:$PWD/site"
exec "$python" -m gpu_check "$@"
