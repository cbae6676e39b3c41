#!/usr/bin/env bash
# Installs this checkout into conda-forge's Python, and trains the README's first example there on
# 2 workers. Needs micromamba. The argument names an environment to keep, and to use again.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
prefix=$(realpath -m "${1:-$folder/conda}")
cd "$folder"
unset PYTHONPATH

test -x "$prefix/bin/python" ||
  micromamba create -q -y -p "$prefix" --override-channels -c conda-forge python=3.11 pip
mkdir source  # A copy, so that nothing that an earlier build has left is used.
git -C "$root" ls-files -z -co --exclude-standard | tar -C "$root" --null --ignore-failed-read -cT - | tar -xC source
"$prefix/bin/pip" uninstall -q -y tf_crossdev
"$prefix/bin/pip" install -q --no-compile "./source[tensorflow]"
rm -rf source

awk '/^```$/ { exit } on; /^```python$/ { on = 1 }' "$root/README.md" > train.py
cat >> train.py <<'PYTHON'
losses = model.history.history["loss"]
print("engine", strategy.engine, strategy.num_workers, losses[-1] < losses[0])
PYTHON
"$prefix/bin/tf-crossdev" run -n 2 train.py | grep -Fx "[1] engine shm 2 True"
