#!/bin/bash
# The first process of the machine that scripts/test-kernel boots.
set -o pipefail
cd "$(dirname "$0")/.." || exit
export PATH=/usr/sbin:/usr/bin
mkdir -p /dev/shm
mount -t tmpfs tmpfs /dev/shm
ln -sfn /proc/self/fd /dev/fd
ip link set lo up

mapfile -t files < <(grep . /chosen-tests)
((${#files[@]})) || files=(tests/agent/test_{private_home,confining,sandbox,undo_journal}.py)
abi=$(.venv/bin/python -c 'from minikit.workspace.sandbox import backends
print(backends.landlock_abi())')
imitated="older or -abi- or bubblewrap-alone"
core="(not slow or private_home or confining) and not (namespaces_are_off or $imitated)"
failed=false

# Takes a title and pytest's arguments. With CI=true, a back end that is missing fails its tests.
round() {
    echo "Linux $(uname -r), Landlock ABI $abi, $(bwrap --version): $1"
    setpriv --reuid=tester --regid=tester --clear-groups \
        env -i HOME=/home/tester PATH=/usr/bin LANG=C.UTF-8 CI=true \
        .venv/bin/python -m pytest -v --tb=short --no-header --timeout=900 -p no:cacheprovider \
        --disable-plugin-autoload -p pytest_timeout -p anyio.pytest_plugin -m '' "${@:2}" \
        </dev/null | cat || failed=true
}

round "with user namespaces" "${files[@]}" -k "$core and not (bare or no-namespaces)"

sysctl -q user.max_user_namespaces=0
round "what is said without user namespaces" --no-namespaces \
    tests/agent/test_private_home.py -k namespaces_are_off
if ((abi >= 3)); then # before that, there is no sandbox left to test
    round "without user namespaces" --no-namespaces \
        "${files[@]}" -k "$core and (bare or no-namespaces or undo_journal)"
fi

$failed || echo "Every round passed."
echo o >/proc/sysrq-trigger
sleep 60 # the kernel would panic if this process ended first
