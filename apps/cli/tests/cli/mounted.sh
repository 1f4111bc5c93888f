# shellcheck shell=bash
# Work on mounts of the server at $transport://$host:$port, whose directory is ./export and whose id is $server.
: "${transport:?} ${host:?} ${port:?} ${server:?} ${sidelane:?}"
top=$PWD
set -E
trap 'echo "failed: $BASH_COMMAND" >&2' ERR

# On 6.1, Soft-RoCE lets its resend timer run on after an acknowledgement. If that fires on one core
# while another is sending, it counts as a timeout, which Linux's 9P client never survives.
second_core=/sys/devices/system/cpu/cpu1/online
[[ $transport == tcp || $(uname -r) == 6.12.* ]] || echo 0 >$second_core
trap 'cd "$top"; umount -lq one two export/{small,hosted} 2>/dev/null || :; echo 1 >$second_core' EXIT

attach() {
  mkdir -p "$1"
  mount -t 9p -o "trans=$transport,port=$port,$2" "$host" "$1"
}

# fails MESSAGE COMMAND...
fails() {
  local said
  if said=$("${@:2}" 2>&1); then return 1; fi
  [[ $said == *"$1"* ]] || { echo "$said" >&2; return 1; }
}

descriptors() { find "/proc/$server/fd" -lname "$top/export*" | wc -l; }

# everyday_work OPTIONS SOURCES
everyday_work() {
  local idle
  idle=$(descriptors)
  if [[ ! -e sources.tar ]]; then
    cp -r "$2/src" tree
    head -c 3000001 /dev/urandom >tree/large
    ln -s main.rs tree/symbolic
    ln tree/main.rs tree/hard
    mkfifo tree/pipe
    chown -Rh --reference "/proc/$server/task" tree
    tar -cf sources.tar tree
  fi
  attach one "$1"
  [[ $1 != *msize=* ]] || grep -q "$top/one .*${1#*,}" /proc/mounts
  cd one || return
  tar -xf ../sources.tar
  diff -r --no-dereference -x pipe ../tree tree
  tar -df ../sources.tar -C ../export

  local git=(git -c safe.directory='*' -c user.name=test -c user.email=test@example.org -C tree/stream)
  "${git[@]}" init -q --template=
  "${git[@]}" add .
  "${git[@]}" commit -qm first
  "${git[@]}" fsck --strict

  python3 -IS - <<'PYTHON'
import os

fd = os.open("unlinked", os.O_CREAT | os.O_RDWR)
os.write(fd, b"before ")
os.unlink("unlinked")
os.write(fd, b"and after")
os.fsync(fd)
os.ftruncate(fd, 10)
os.fchmod(fd, 0o600)
assert (os.pread(fd, 99, 0), os.fstat(fd).st_size) == (b"before and", 10)
assert os.statvfs(".").f_blocks == os.statvfs("../export").f_blocks

os.mkdir("../export/many")
os.chmod("../export/many", 0o777)
for number in range(3000):
    os.mknod(f"../export/many/{number}")
PYTHON
  rm -r many tree
  [[ -z $(ls -A ../export) ]]
  cd ..
  umount one
  until (($(descriptors) == idle)); do sleep 0.05; done
}

# Each way, with messages that are short and that fill msize.
brief_work() {
  head -c 1000001 /dev/urandom | tee original >export/theirs
  attach one cache=none
  cmp original one/theirs
  mkdir one/directory
  cp original one/directory/ours
  cmp original export/directory/ours
  [[ $(ls one) == $'directory\ntheirs' ]]
  umount one
}

two_mounts() {
  # The guest's tmpfs has no extended attributes, but the directory that it shares with its host has.
  mkdir export/hosted
  mount --bind "$(mktemp -d -p /run/job)" export/hosted
  attach one cache=none
  attach two cache=none
  echo first >one/file
  echo second >>two/file
  mv one/file one/renamed
  [[ $(stat -c %o two/renamed) == 65536 ]]
  [[ $(<two/renamed) == $'first\nsecond' && $("$sidelane" 9p get "rdma://$host:$port" renamed -) == $(<one/renamed) ]]

  fails 'failed to get lock' flock one/renamed flock -n --verbose two/renamed true
  flock -n two/renamed true

  python3 -IS - <<'PYTHON'
import fcntl
import os
import struct

one, two = (os.open(f"{mount}/renamed", os.O_RDWR) for mount in ("one", "two"))
fcntl.lockf(one, fcntl.LOCK_EX, 10, 5)
fcntl.lockf(two, fcntl.LOCK_EX | fcntl.LOCK_NB, 5, 0)
found = fcntl.fcntl(two, fcntl.F_GETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 0, 0, 0))
assert struct.unpack("hhqqi4x", found)[:4] == (fcntl.F_WRLCK, 0, 5, 10)
try:
    fcntl.lockf(two, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, 14)
    raise AssertionError("both have the lock")
except BlockingIOError:
    os.close(one)
fcntl.lockf(two, fcntl.LOCK_EX | fcntl.LOCK_NB)

os.close(os.open("one/hosted/file", os.O_CREAT))
os.setxattr("one/hosted/file", "user.key", b"value")
assert (os.listxattr("two/hosted/file"), os.getxattr("two/hosted/file", "user.key")) == (["user.key"], b"value")
os.removexattr("two/hosted/file", "user.key")
assert os.listxattr("one/hosted/file") == []
PYTHON
}

full_disk() {
  mkdir export/small
  mount -t tmpfs -o size=1m small export/small
  attach one cache=none
  fails 'No space left' dd if=/dev/zero of=one/small/file bs=300k count=5
  echo old >one/small/file
  fails 'No space left' "$sidelane" 9p put "rdma://$host:$port" small/file - < <(head -c 3M /dev/zero)
  [[ $(ls -A export/small) == file && $(<one/small/file) == old ]]
}

# A call that the server left unanswered would never return.
stop_under_load() {
  local writer
  for writer in 1 2 3; do
    dd if=/dev/zero of="one/$writer" bs=4k 2>/dev/null &
    until [[ -s export/$writer ]]; do sleep 0.05; done
  done
  kill -TERM "$server"
  wait
}

# owners UID: whose a plain user's new file is.
owners() {
  local nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups)
  attach one access=user
  "${nobody[@]}" mkfifo one/new
  [[ $(stat -c %u export/new) == "$1" ]]
  (umask 77 && echo private >one/private)
  [[ $(stat -c %u export/private) == 0 ]]
  (($1 == 0)) || fails 'Permission denied' "${nobody[@]}" cat one/private
  fails 'not permitted' mknod one/null c 1 3
  mknod export/null c 1 3
  fails 'not permitted' chown 7 one/null
  fails 'not permitted' chmod u+s one/new
}

shared_repository() {
  local nobody=(setpriv --reuid 65534 --regid 65534 --clear-groups)
  attach one access=user
  "${nobody[@]}" git init -q --template= --shared=group one/repository
  [[ -g export/repository/.git/objects && -g one/repository/.git/objects ]]
  fails 'not permitted' "${nobody[@]}" chmod g+s one/repository/.git/HEAD
  umount one
}
