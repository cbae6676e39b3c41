#!/usr/bin/env bash
# Installs the wheel in dist/, and then the last commit from its git URL, where no compiler can be
# found and beside tensorflow-cpu. Each must train the README's first example on 2 workers.
set -euo pipefail
root=$(realpath "$(dirname "$0")/..")
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
cd "$folder"

python3 -m venv venv
ln -s "$(command -v git)" venv/bin
awk '/^```$/ { exit } on; /^```python$/ { on = 1 }' "$root/README.md" > train.py
echo 'print("engine", strategy.engine, tf_crossdev._native.why_unavailable("gloo"))' >> train.py
bare() { PATH="$folder/venv/bin" "$@"; }

bare pip install -q --no-compile tensorflow-cpu
for source in "$root"/dist/*.whl "git+file://$root"; do
  bare pip install -q --no-cache-dir "$source"
  test "$(bare pip list --format freeze | grep -c '^tensorflow')" = 1
  test "$(ldd venv/lib/*/site-packages/tf_crossdev/_native/*.so | grep -c 'libgloo\|libstdc++')" = 0
  bare tf-crossdev run -n 2 train.py | grep -Fx "[1] engine shm None"
  bare pip uninstall -q -y tf_crossdev
done
