//! The README's example between two hosts, each of them a container with the usual limits.
//!
//! The hosts are network namespaces with one cable between them, and their addresses exist nowhere else.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::{Resource, getrlimit, getuid};
use seccompiler::SeccompAction;

use crate::confinement::{NUMA, forbid};
use crate::examples::{Running, program};
use crate::harness::*;

tests! {
    TCP: the_readmes_example_crosses_two_hosts_with_no_privilege;
}

const CABLE: &str = "mount -t tmpfs hosts /run; ip netns add host1; ip netns add host2
    ip link add eth0 netns host1 type veth peer name eth0 netns host2
    for n in 1 2; do
        ip -n host$n address add 192.0.2.$n/24 dev eth0
        ip -n host$n link set eth0 up
        ip -n host$n link set lo up
    done";

/// Gives the container directories of its own, and a copy of the program that anyone can reach.
const FURNISH: &str = r#"exec <"$0"
    mount -t tmpfs -o size=64k shm /dev/shm; mount -t tmpfs -o mode=755 run /run; mount -t tmpfs tmp /tmp
    cat >/tmp/shout; chmod 755 /tmp/shout; cd /; exec "$@" </dev/null"#;

/// Says what it is left with, and becomes the program.
const ENTER: &str = r#"echo $(grep -E '^Cap(Eff|Bnd)' /proc/self/status) $(ulimit -Hl) $(ulimit -Hn)
    exec /tmp/shout "$@""#;

fn container(host: u8, memlock: usize, as_user: &str, arguments: [&str; 2]) -> Command {
    let isolate = format!(
        "--pdeathsig KILL nsenter --net=/run/netns/host{host} \
         unshare --mount --ipc --uts --pid --kill-child --mount-proc sh -ec"
    );
    let restrict = format!(
        "prlimit --memlock={memlock} --nofile=1024 setpriv {as_user} --bounding-set -all \
         --inh-caps -all --pdeathsig KILL env -i PATH=/usr/bin:/bin sh -ec"
    );
    let mut command = Command::new("setpriv");
    command.args(isolate.split_whitespace()).arg(FURNISH).arg(program("shout"));
    command.args(restrict.split_whitespace()).args([ENTER, "-"]).args(arguments);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn the_readmes_example_crosses_two_hosts_with_no_privilege(_: &Net) {
    let (_, example) = include_str!("../../../examples/shout.rs").split_once("\n\n").unwrap();
    assert!(include_str!("../../../../README.md").contains(&format!("```rust\n{example}```")));

    // Root becomes nobody. Any other user is root only in a namespace, and gives up even that.
    let (wrapper, as_user): (&[_], _) = match getuid().is_root() {
        true => (&["unshare", "--net", "--mount"], "--reuid 65534 --regid 65534 --clear-groups"),
        false => (&["unshare", "--net", "--mount", "--map-root-user"], ""),
    };
    Process::wrapped(wrapper, "client", as_user, "", |node| {
        shell(CABLE);
        // As Docker's default profile does.
        forbid(&NUMA, SeccompAction::Errno(libc::EPERM as u32));
        let most = getrlimit(Resource::Memlock).maximum.map_or(usize::MAX, |most| most as usize);
        for scheme in ["tcp", "auto"] {
            for memlock in [64 * KIB, most.min(8 * MIB)] {
                serve_and_call(scheme, memlock, &node.address);
            }
        }
    })
    .finish();
}

fn serve_and_call(scheme: &str, memlock: usize, as_user: &str) {
    let everywhere = format!("{scheme}://*:0");
    let server = container(1, memlock, as_user, ["serve", &everywhere]).spawn();
    let (mut server, mut line) = (Running(server.unwrap()), String::new());
    BufReader::new(server.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    let port = line.trim().strip_prefix(&format!("listening on {scheme}://0.0.0.0:")).expect(&line);

    let address = format!("{scheme}://192.0.2.1:{port}");
    let output = container(2, memlock, as_user, ["call", &address]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let limits = format!("CapEff: {0:016} CapBnd: {0:016} {1} 1024", 0, memlock / KIB);
    assert_eq!(String::from_utf8_lossy(&output.stdout), format!("{limits}\nPING\n"));
}
