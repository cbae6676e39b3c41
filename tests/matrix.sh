#!/usr/bin/env bash
# Runs the Keras parity tests on the wheel in dist/, in a new environment for each row of versions.
# The arguments name rows; by default all run.
set -euo pipefail
cd "$(dirname "$0")/.."

parity="tests/test_contracts.py tests/keras tests/tables tests/strategy/saving"
declare -A pythons=([oldest]="${OLDEST_PYTHON:-python3.10}")
declare -A packages=(
  [oldest]="tensorflow-cpu==2.16.2 keras==3.10.0"
  [3.12]="tensorflow==2.20.0 keras==3.12.0 keras-hub tensorflow-text==2.20.1"
  [newest]="tensorflow tf_keras tensorflow-recommenders"
  [conda]="tensorflow"
)
declare -A tests=(
  [oldest]="$parity tests/comm/test_shm.py --ignore tests/keras/v2/test_tf_keras.py"
  [3.12]="$parity --ignore tests/keras/v2/test_tf_keras.py"
  [newest]="$parity"
  [conda]="$parity tests/comm tests/cli --ignore tests/keras/v2/test_tf_keras.py -k not(mpi)"
)
declare -A marks=([3.12]="")

for row in ${@:-oldest 3.12 newest conda}; do
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  if [ "$row" = conda ]; then  # It is built for an old C library, so its os module lacks functions.
    micromamba create -q -y -p "$folder/venv" --override-channels -c conda-forge python=3.11 pip
  else
    "${pythons[$row]:-python3}" -m venv "$folder/venv"
  fi
  "$folder/venv/bin/pip" install -q --no-compile ${packages[$row]} "$(echo dist/*.whl)[test]"
  cp -r tests pyproject.toml "$folder"  # So that they import the wheel, and not the checkout.
  left_out="huge or exhaustive or launchers or integrations${marks[$row]- or keras_hub}"
  (cd "$folder" && venv/bin/pytest -n 2 --dist worksteal -m "not ($left_out)" ${tests[$row]})
  rm -rf "$folder"
done
