# shellcheck shell=bash
# Sourced by the other scripts. Nothing here uses the network unless something is missing.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# The library passes over this folder for as long as it does not exist.
nvrtc_dir=$PWD/.deps/nvrtc
build_options=(-Dtests=enabled "-Dnvrtc_dir=$nvrtc_dir")

# require_packages PACKAGE CHECK...: installs each Debian package whose shell check fails.
require_packages() {
    local missing=() sudo=()
    while (($#)); do
        eval "$2" &>/dev/null || missing+=("$1")
        shift 2
    done
    ((${#missing[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install your system's counterparts of these Debian packages: ${missing[*]}" >&2
        exit 1
    fi
    echo "Installing ${missing[*]}"
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends "${missing[@]}"
}

configure() {
    require_packages \
        build-essential 'command -v cc && command -v c++' \
        meson 'command -v meson' \
        ninja-build 'command -v ninja' \
        python3 'command -v python3' \
        python3-dev 'python3-config --includes' \
        pkg-config 'command -v pkg-config' \
        libcmocka-dev 'pkg-config cmocka' \
        libjson-c-dev 'pkg-config json-c' \
        libpcre2-dev 'pkg-config libpcre2-8' \
        libxxhash-dev 'pkg-config libxxhash'
    if [[ ! -f build/build.ninja ]]; then
        meson setup build "${build_options[@]}"
    elif [[ $(meson introspect --buildoptions build) != *"$nvrtc_dir"* ]]; then
        meson configure build "${build_options[@]}"
    fi
}

# fetch_nvrtc WHEEL LINK: makes LINK the folder of that wheel's libraries.
fetch_nvrtc() {
    echo "Fetching $1 into .deps/"
    require_packages python3-pip 'python3 -m pip --version' ca-certificates 'test -d /etc/ssl/certs'
    rm -rf "$2" "$2-wheel"
    python3 -m pip install --quiet --no-deps --only-binary=:all: --target "$2-wheel" "$1"
    ln -sr "$2-wheel"/nvidia/*/lib "$2"
}

provide_nvrtc() {
    local wheel
    wheel=$(python3 scripts/missing_nvrtc.py build/lib/libmircuda.so)
    [[ -z $wheel ]] || fetch_nvrtc "$wheel" .deps/nvrtc
}

# Exports an interpreter that has what the Python tests need: the user's, or one in .deps/.
provide_test_python() {
    for MIRCUDA_TEST_PYTHON in "${MIRCUDA_TEST_PYTHON:-python3}" "$PWD/.deps/python/bin/python"; do
        export MIRCUDA_TEST_PYTHON
        "$MIRCUDA_TEST_PYTHON" -m pip install --dry-run --no-index \
            -r tests/python/requirements.txt &>/dev/null && return
    done
    echo "Fetching PyTorch and transformers into .deps/"
    require_packages python3-venv 'python3 -c "import ensurepip"' git 'command -v git'
    python3 -m venv .deps/python
    .deps/python/bin/pip install --quiet --no-cache-dir -r tests/python/requirements.txt
}

# Puts vLLM into a folder that only the plugin's tests see. It needs Python 3.11.
provide_test_vllm() {
    local list=tests/python/vllm_plugin/requirements.txt folder=.deps/vllm stamp
    "$MIRCUDA_TEST_PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || return 0
    stamp=$("$MIRCUDA_TEST_PYTHON" --version && cat "$list")
    [[ ! -f $folder/stamp || $(<"$folder/stamp") != "$stamp" ]] || return 0
    echo "Fetching vLLM into .deps/"
    rm -rf "$folder"
    "$MIRCUDA_TEST_PYTHON" -m pip install --quiet --no-deps --no-compile --only-binary=:all: \
        --target "$folder" -r "$list"
    echo "$stamp" >"$folder/stamp"
}

# build [TARGET...]: everything, unless Meson targets are named.
build() {
    configure
    meson compile -C build "$@"
    provide_nvrtc
}
