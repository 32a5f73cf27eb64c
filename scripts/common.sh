# Sourced by the other scripts, from the repository's root.

export PATH=$PWD/.venv/bin:$PATH

fail() {
  echo "$0: $*" >&2
  exit 1
}

# Installs those of the named Debian packages that are missing.
apt_install() {
  local package missing=()
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || fail "first run: sudo apt-get install ${missing[*]}"
  # One unreachable source must not stop this; the install fails if a needed one was missed.
  apt-get -qq update || true
  DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}"
}
