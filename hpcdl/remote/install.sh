# shellcheck shell=bash disable=SC2154
# Run by start.sh, which sets two variables. It makes a venv, and installs the wheels on stdin.
# Arguments: the venv's name, a Python or nothing, the size of the wheels' tar file, pip's arguments.
# Queued jobs use the venv that they were submitted from, so another build gets another.
cores=$hpcdl_cores
venv=$cores/$1 chosen=$2 size=$3
shift 3
printf '\036ready\036' >&2
printf '\036ready\036'
wheels=$(mktemp -d) || exit 1
trap 'rm -rf "$wheels"' EXIT
head -c "$size" | tar -xmf - -C "$wheels" || exit 1

is_new_enough() { "$1" -I -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; }
if [[ ! -x $venv/bin/pip ]]; then
    [[ $chosen ]] && pythons=("${chosen/#\~/$HOME}") || pythons=(python3 python3.{15..10} python)
    for python in "${pythons[@]}" ''; do is_new_enough "$python" && break; done
    [[ $python ]] || exit 10
    mkdir -p "$cores" && "$python" -I -m venv --clear "$venv" >&2 || exit 11
fi

if ! "$venv/bin/python" -I -m pip install --quiet --disable-pip-version-check --no-input --no-user \
    --find-links "$wheels" "$wheels"/hpcdl_core-*.whl "$@" >"$wheels/said" 2>&1; then
    "$venv/bin/python" -I -c 'import platform as p
print(*p.python_version_tuple()[:2], p.machine(), p.libc_ver()[1] or "2.17")'
    tail -n 4 "$wheels/said"
    exit 12
fi
"$venv/bin/hpcdl" --version >/dev/null && ln -sfn "${venv##*/}" "$cores/$hpcdl_version" || exit 1
echo "$venv"
exit 0
