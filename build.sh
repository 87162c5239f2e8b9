#!/bin/sh
# The one entry for people and CI. It needs Python 3.10 or later and a C compiler.
set -eu

usage() {
    cat <<'END'
usage: ./build.sh COMMAND

  demo              run two tenants on one GPU, real or simulated, and show lending
  test [ARGS...]    run the tests; ARGS go to pytest (--all, --cluster, --rocm PREFIX, --hardware, -k NAME)
  lint              ruff, mypy, import-linter, compiler warnings and clang-tidy
  bench [ARGS...]   measure the cost, against no shim (--against FILE adds another audit library)
  soak [SECONDS]    run 40 slices under kills, stops and resizes, and check them throughout
  fuzz [SECONDS]    fuzz the parsers with libFuzzer (needs clang; default 60 s)
  wheel             build an sdist and a wheel in dist/
  setup             only make the virtual environment

test, bench and soak take --tree rocm7 as their first option, to run on Debian's ROCm 7 (see .ci/tree).
Everything is installed in .venv, or in $VGPU_VENV. $PYTHON and $CC choose the tools.
END
}

say() { printf 'build.sh: %s\n' "$*" >&2; }
die() { say "$*"; exit 1; }

find_python() {
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11 python3.10 python}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    die "found no Python 3.10 or later${PYTHON:+ at $PYTHON} (install one, or set PYTHON to its path)"
}

make_venv() {
    "$python" -c 'import pip' 2>/dev/null && return
    base=$(find_python)
    # Not the link python3, which may come to mean another version, as it does under .ci/tree.
    base=$("$base" -c 'import os, sys; print(os.path.realpath(sys.executable))')
    say "making a virtual environment in $venv"
    "$base" -m venv "$venv" >&2 ||
        die "$base cannot make a virtual environment in $venv (Debian and Ubuntu: apt install python3-venv)"
}

check_compiler() {
    compiler=${CC:-cc}
    echo '#include <stdio.h>' | $compiler -E - >/dev/null 2>&1 ||
        die "found no working C compiler as '$compiler' (install gcc and the libc headers, or set CC)"
    headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    [ -f "$headers/Python.h" ] ||
        die "found no Python.h in $headers (install python3-dev, or python3-devel)"
}

# An editable install with some extras, repeated only when something that it was built from changes.
install() {
    make_venv
    extras=$(echo "$@" | tr ' ' ,)
    sources=$({ pwd; find csrc setup.py pyproject.toml shim/vgpu_shim/_build.py -type f -exec cksum {} + | sort; } | cksum)
    missing=$(for extra; do grep -qsxF "$sources" "$venv/.vgpu-$extra" || echo "$extra"; done)
    if [ -z "$missing" ] && "$python" -c "$is_built" 2>/dev/null; then
        return
    fi
    check_compiler
    say "building vgpu and installing its dependencies"
    # Another extra's stamp is stale unless it is of these same sources.
    grep -sLxF "$sources" "$venv"/.vgpu-* | while read -r stale; do rm -f "$stale"; done
    CC=$compiler "$python" -m pip install --quiet --disable-pip-version-check --editable ".[sim,$extras]" >&2 ||
        die "pip could not install vgpu (its message is above)"
    for extra; do echo "$sources" >"$venv/.vgpu-$extra"; done
}

# The simulated MI300X needs ROCm 6 or later.
fetch_runtime() {
    [ -z "${VGPU_ROCM_PATH:-}" ] || return 0
    "$python" - 2>/dev/null <<'END' || "$venv/bin/vgpu" sim fetch >&2
from vgpu.simulator.runtime import find_runtime
raise SystemExit(find_runtime(oldest=(6,)).is_older_than((6,)))
END
}

[ $# -gt 0 ] || { usage >&2; exit 2; }
command=$1 option=
shift
case ${VGPU_VENV:-/} in /*) ;; *) VGPU_VENV=$PWD/$VGPU_VENV ;; esac
cd "$(dirname "$0")"
venv=${VGPU_VENV:-$PWD/.venv}
python=$venv/bin/python
is_built='import os, vgpu_shim as s; os.stat(s.shim_path()), os.stat(s.simulator_path())'
case $command in -h | --help | help) usage; exit ;; esac
[ "$(uname -sm)" = "Linux x86_64" ] || die "vgpu runs on Linux x86_64, and this is $(uname -sm)"

case $command:${1:-} in
test:--tree | bench:--tree | soak:--tree)
    [ $# -ge 2 ] || die "--tree needs a name, such as rocm7"
    tree=$2
    shift 2
    .ci/tree install "$tree"
    # First, since a library that was built on the tree's glibc might not load outside it.
    install test
    exec .ci/tree run "$tree" ./build.sh "$command" "$@"
    ;;
esac

case $command in
demo)
    install sim
    PATH=$venv/bin:$PATH exec "$python" -m vgpu.cli.demo "$@"
    ;;
test)
    install test
    # The tests start thousands of commands, and each would compile vgpu anew.
    unset PYTHONDONTWRITEBYTECODE
    # pytest would take a separate value for a test path, and look there for its configuration.
    for argument; do
        shift
        case $argument in
        --rocm) option=--rocm= ;;
        *) set -- "$@" "$option$argument" && option= ;;
        esac
    done
    [ -z "$option" ] || die "--rocm needs a prefix, such as /opt/rocm"
    case " $* " in *" --rocm="*) ;; *) fetch_runtime ;; esac
    # One more than the cores, since many tests spend time waiting.
    exec "$python" -m pytest --numprocesses $(($(nproc) + 1)) --maxprocesses 8 --dist loadgroup "$@"
    ;;
lint)
    install lint
    exec "$python" .ci/lint.py
    ;;
bench | soak)
    install test
    fetch_runtime
    PYTHONPATH=tests exec "$python" "benchmarks/$command.py" "$@"
    ;;
fuzz)
    install test
    PYTHONPATH=tests exec "$python" -m support.fuzz "$@"
    ;;
wheel)
    install test
    exec "$python" -m build "$@"
    ;;
setup)
    install test lint
    fetch_runtime
    ;;
*)
    say "unknown command '$command'"
    usage >&2
    exit 2
    ;;
esac
