#!/bin/sh
# Runs pytest for Meson, with the interpreter that scripts/test has found.
python=${MIRCUDA_TEST_PYTHON:-python3}
find_modules='import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))'
if ! "$python" -c "$find_modules" accelerate peft pytest torch transformers; then
    echo "1..0 # SKIP $python lacks what tests/python/requirements.txt lists"
    exit 0
fi
case $* in *vllm_plugin*)
    "$python" -c "$find_modules" vllm || { echo "1..0 # SKIP vLLM is not in .deps/vllm"; exit 0; }
esac
cd "$(dirname "$0")" && exec "$python" -m pytest -p no:terminal -p no:cacheprovider "$@"
