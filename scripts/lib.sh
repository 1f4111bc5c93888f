# shellcheck shell=bash
# What the other scripts share. Source it; it moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
PATH=$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin
# shellcheck disable=SC2034  # For the scripts that source this.
{
  target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
  build_packages=(build-essential pkg-config libclang-dev libibverbs-dev librdmacm-dev ibverbs-providers libhwloc-dev libudev-dev)
  program_packages=(curl git iperf3 nginx-light python3 rdmacm-utils redis-server redis-tools)
  guest_packages=(qemu-system-x86 busybox-static cpio kmod iproute2 xz-utils zstd)
  # Cargo's options for a build that runs little: our own crates take most of the time to optimise.
  unoptimised=(--config=profile.checked.package.sidelane{,-{bench,cli,mempool,ninep,polling,preload}}.opt-level=0)
}

say() { echo "${0##*/}: $*" >&2; }
die() { say "$*"; exit 1; }

[[ -n ${SIDELANE_TEST_SOFT_ROCE:-} ]] || command -v cargo >/dev/null || die "Rust is not installed; get it with rustup"

as_root() {
  if ((EUID == 0)); then "$@"; else command -v sudo >/dev/null && sudo "$@"; fi
}

# Installs those of the named packages that are missing, and fails if it cannot.
install_packages() {
  local package missing=()
  command -v dpkg-query >/dev/null || { say "this is not Debian or Ubuntu, so nothing can be installed: $*"; return 1; }
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  say "these system packages are missing, and will be installed: ${missing[*]}"
  as_root apt-get -qq update >&2 || true
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "${missing[@]}" >&2
}

# make_venv DIRECTORY PACKAGE...: a Python environment with these, unless it is there.
make_venv() {
  [[ $(cat "$1/installed" 2>/dev/null) != "${*:2}" ]] || return 0
  python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv python3-dev ||
    die "cannot install Python"
  python3 -m venv --clear "$1"
  "$1/bin/pip" install --quiet --disable-pip-version-check --no-compile "${@:2}" >&2
  echo "${*:2}" >"$1/installed"
}

# The guest's kernel comes from apt's lists, which a fresh machine may not have.
prepare_guest() {
  install_packages "${guest_packages[@]}" || die "cannot install what the guest needs"
  apt-cache show linux-image-amd64 linux-image-generic 2>/dev/null | grep -c ^Package >/dev/null ||
    as_root apt-get -qq update >&2
}

# Builds the workspace's tests. Sets `behaviour` and `cli` to those two programs, and `unit_tests` to the rest.
# shellcheck disable=SC2034
build_tests() {
  local log program
  # Only a build makes the preloaded library.
  log=$(cargo build --locked --workspace --profile checked --lib --bins --examples --tests --color never 2>&1) || die "$log"
  log=$(cargo test --locked --workspace --profile checked --no-run --color never 2>&1) || die "$log"
  unit_tests=()
  while read -r program; do
    case $program in
      behaviour-*) behaviour=$target/checked/deps/$program ;;
      cli-*) cli=$target/checked/deps/$program ;;
      *) unit_tests+=("$target/checked/deps/$program") ;;
    esac
  done < <(sed -n 's|^ *Executable .*/\(.*\))$|\1|p' <<<"$log")
}

# Copies the checkout's files, as they are now, to a directory.
copy_checkout() {
  git ls-files -z --cached --others --exclude-standard |
    tar -c --format=posix --null --ignore-failed-read -T - | tar -x -C "$1"
}

# Makes a git repository of them. The same files give the same commit.
commit_checkout() {
  rm -rf "$1"
  mkdir -p "$1"
  copy_checkout "$1"
  git -C "$1" init --quiet
  git -C "$1" add --all
  GIT_AUTHOR_DATE='@0 +0000' GIT_COMMITTER_DATE='@0 +0000' \
    git -C "$1" -c user.name=packages -c user.email=packages@localhost commit --quiet -m 'The checkout'
}

# Runs a shell command in a guest. The guest has a /tmp of its own, so a build there is shared in.
in_guest() {
  local share=
  [[ $target/ != /tmp/* ]] || share=$target
  RDMA_VM_SHARE=$share RDMA_VM_TIMEOUT=${RDMA_VM_TIMEOUT:-2400} scripts/rdma-vm bash -ec "$1"
}

# Runs a shell command on the RDMA device that SIDELANE_TEST_IP names, or else in a guest.
on_device() {
  if [[ -n ${SIDELANE_TEST_IP:-} ]]; then
    bash -ec "$1"
  else
    prepare_guest
    in_guest "export SIDELANE_TEST_IP=192.0.2.1 SIDELANE_TEST_SOFT_ROCE=1; $1"
  fi
}
