# Sourced by the other scripts. Makes .venv from pinned versions, once.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

pythons() {
  local name
  for name in python3.12 python3.13 python3 python python3.14; do command -v "$name" || true; done
  ls -d "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python 2>/dev/null || true
  if command -v uv >/dev/null; then uv python find --no-project --system '>=3.12' 2>/dev/null || true; fi
  ls -d "${UV_PYTHON_INSTALL_DIR:-$HOME/.local/share/uv/python}"/cpython-3.1[2-9]*/bin/python3 2>/dev/null || true
}

# Prints the first Python that is new enough and can run the given statement.
find_python() {
  local python
  while read -r python; do
    if "$python" -c "import sys; assert sys.version_info >= (3, 12); $1" </dev/null 2>/dev/null; then
      echo "$python"
      return
    fi
  done < <(pythons)
  return 1
}

# The lowest value among the GPUs of one of nvidia-smi's fields.
gpu_field() { nvidia-smi --query-gpu="$1" --format=csv,noheader 2>/dev/null | sort -V | sed -n 1p; }

# CUDA 13 needs driver 580 and compute capability 7.5. CUDA 12 needs driver 525.
cuda_extra() {
  local driver capability
  driver=$(gpu_field driver_version) || true
  capability=$(gpu_field compute_cap) || true
  if ! [[ $driver =~ ^[0-9]+\. ]] || [ "${driver%%.*}" -lt 525 ]; then
    if [ "${JAX_PLATFORMS:-}" = cpu ]; then return; fi
    echo "JAX needs NVIDIA's driver 525 or later, and nvidia-smi reports '$driver'." \
      "Upgrade the driver, or set JAX_PLATFORMS=cpu to run without the GPU." >&2
    return 1
  elif [ "${driver%%.*}" -lt 580 ] || [[ $capability =~ ^([0-6]\.|7\.[0-4]) ]]; then
    echo "[cuda12]"
  else
    echo "[cuda]"
  fi
}

hardware_extra() {
  if nvidia-smi -L 2>/dev/null | grep GPU >/dev/null; then
    cuda_extra
    return
  fi
  # A TPU is a PCI device of Google's. So are its VMs' network and disk controllers, of classes 01 and 02.
  local device
  for device in /sys/bus/pci/devices/*; do
    if grep -qs 0x1ae0 "$device/vendor" && grep -qsE '^0x(ff|12)' "$device/class"; then
      echo "[tpu]"
      return
    fi
  done
}

# Installs the project, and the dependency group and the extra named if any, unless .venv has them already.
ensure_venv() {
  local group=${1:-} optional=${2:-} extra wanted stamp python
  extra=$(hardware_extra) || exit 1
  wanted="$root $extra $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  stamp=$venv/installed-${group:-core}${optional:+-$optional}
  if [ -x "$venv/bin/python" ] && [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ]; then return; fi

  # The two CUDA builds overwrite each other's libraries, so a change of build starts afresh.
  local had
  had=$(grep -osE '\[cuda(12)?\]' "$venv/installed-core") || true
  if [[ $extra == *cuda* && ${had:-$extra} != "$extra" ]] || ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
    python=$(find_python "import ensurepip, venv") || {
      echo "hybridserve needs Python 3.12 or later with its venv module, and found none on PATH or among" \
        "pyenv's and uv's. 'uv python install 3.12' gets one." >&2
      exit 1
    }
    "$python" -m venv --clear "$venv"
  fi
  if [ -n "$optional" ]; then extra=${extra/]/,$optional]} && extra=${extra:-[$optional]}; fi
  echo "Installing hybridserve$extra ${group:+with its $group tools }into .venv. This takes a minute or two, once." >&2
  (
    cd "$root"
    "$venv/bin/python" -m pip install -qq 'pip>=25.1' # for --group
    "$venv/bin/python" -m pip install -qq --constraint constraints.txt --editable ".$extra" ${group:+--group "$group"}
  ) </dev/null >&2
  echo "$wanted" | tee "$stamp" >"$venv/installed-core"
}
