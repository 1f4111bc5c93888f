//! Where RDMA works, and each way in which it does not.

use sidelane::CloseReason;

use super::by_hand::{Meeting, RDMA};
use super::*;

tests! {
    AUTO_ON_A_CARD: without_shared_memory_a_card_carries_both_hellos_windows,
        the_cards_listener_takes_nobody_without_the_proof_and_then_closes;
    GUEST_AUTO: an_address_or_a_source_with_no_card_gives_tcp,
        too_little_locked_memory_on_either_side_gives_tcp_with_that_reason,
        a_device_that_cannot_be_opened_on_either_side_gives_tcp,
        a_window_that_a_card_could_not_take_keeps_its_atomics_over_tcp;
    TWO_HOSTS_AUTO: two_hosts_get_rdma,
        rdma_whose_packets_are_lost_at_any_step_gives_tcp_in_time,
        rdma_whose_packets_would_not_fit_gives_tcp;
}

const NO_SHM: &str = "auto.transports=rdma,tcp";
/// Root may lock any amount.
const LOW_MEMLOCK: [&str; 6] =
    ["prlimit", "--memlock=4194304", "setpriv", "--reuid=1234", "--regid=1234", "--clear-groups"];

fn at_the_card() -> String {
    format!("auto://{}:0", Net::ip())
}

fn without_shared_memory_a_card_carries_both_hellos_windows(_: &Net) {
    assert_eq!(exchange_windows(&at_the_card(), NO_SHM), Transport::Rdma);
    let server = Process::server("auto://[::]:0", "", Node::echo);
    let address = server.address.replace("[::]", &Net::ip());
    expect(&[], (&address, NO_SHM), "rdma", &["[unlisted, not shm"]);
    expect(&[], (&address, ""), "shm", &[]);
}

fn the_cards_listener_takes_nobody_without_the_proof_and_then_closes(_: &Net) {
    let (mut server, mut stranger) = (listening(&at_the_card(), ""), Node::new(""));
    let (mut meeting, _) = Meeting::begin(&mut server, RDMA);
    let address = format!("rdma://{}:{}", Net::ip(), meeting.invitation().port);
    let reason = stranger.refusal(&address);
    assert!(matches!(&reason, CloseReason::Refused(why) if why.contains("no proof")), "{reason}");
    meeting.give_up(RDMA);
    meeting.await_accept();
    assert_eq!(stranger.refusal(&address), CloseReason::NoListener);
    server.turn();
    assert!(server.seen.is_empty(), "{:?}", server.seen);
}

fn an_address_or_a_source_with_no_card_gives_tcp(net: &Net) {
    let server = net.server("", Node::echo);
    expect(&[], (&server.address, NO_SHM), "tcp", &["not rdma: at the server: ", "loopback"]);
    let server = Process::server(&at_the_card(), NO_SHM, Node::echo);
    let parts = ["[unreachable, not rdma: at the client: ", "check rdma.source"];
    expect(&[], (&server.address, "rdma.source=192.0.2.99"), "tcp", &parts);
}

/// The side that runs under `wrapper` must be named as the one that failed, for this reason.
#[track_caller]
fn expect_tcp_on_either_side(wrapper: &[&str], why: &str) {
    for (side, client, server) in [("client", wrapper, &[][..]), ("server", &[], wrapper)] {
        let server = Process::wrapped(server, "server", &at_the_card(), NO_SHM, Node::echo);
        let side = format!("[failed, not rdma: at the {side}: ");
        expect(client, (&server.address, ""), "tcp", &[&side, why]);
    }
}

fn too_little_locked_memory_on_either_side_gives_tcp_with_that_reason(_: &Net) {
    expect_tcp_on_either_side(&LOW_MEMLOCK, "the memlock limit is 4194304 bytes");
}

fn a_device_that_cannot_be_opened_on_either_side_gives_tcp(_: &Net) {
    let hide = r#"mount -t tmpfs none /dev/infiniband; exec "$0" "$@""#;
    expect_tcp_on_either_side(&["unshare", "--mount", "sh", "-ec", hide], "/dev/infiniband");
}

fn a_window_that_a_card_could_not_take_keeps_its_atomics_over_tcp(_: &Net) {
    use sidelane::{Hello, Outcome, Rights, Window};
    let settings = format!("{NO_SHM} pool.size=256KiB rdma.shared_buffers=0");
    let server = Process::wrapped(&LOW_MEMLOCK, "server", &at_the_card(), &settings, |server| {
        server.admit_with(&Hello::new().window(&Window::new(8 * MIB, Rights::ALL).unwrap()));
        server.echo();
    });
    let mut client = Node::new("");
    let conn = client.dial(&server.address);
    let (transport, fallbacks) = outcome_of(&client, conn);
    assert!(transport == Transport::Tcp && fallbacks[1].reason.contains("register 8388608 bytes"));
    client.endpoint.fetch_add(&client.hello_window.unwrap(), 0, 1, 0).unwrap();
    assert!(matches!(client.done(0), Ok(Outcome::Previous(0))));
}

fn two_hosts_get_rdma(net: &Net) {
    let server = Process::remote_over(net.transport, "", Node::echo);
    expect(&[], (&server.address, ""), "rdma", &["[unreachable, not shm", "on another host"]);
}

/// Runs a command, and another when it drops.
struct Change(&'static str);

impl Change {
    fn new(change: &str, undo: &'static str) -> Self {
        shell(change);
        Self(undo)
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        shell(self.0);
    }
}

fn rdma_whose_packets_are_lost_at_any_step_gives_tcp_in_time(net: &Net) {
    let server = Process::remote_over(net.transport, "auto.timeout=3s", Node::echo);
    // The CM's request, its reply and its last packet, by their attributes.
    for (way, attribute) in [("egress", 0x10), ("ingress", 0x13), ("egress", 0x14)] {
        let lose = format!(
            "tc qdisc add dev rdma0 clsact
             tc filter add dev rdma0 {way} protocol ip u32 match ip protocol 17 0xff \
               match u32 1 0xffffff at 32 match u16 {attribute:#x} 0xffff at 64 action {}",
            // Soft-RoCE sends a packet again at once if it hears of a drop.
            if way == "egress" { "trap" } else { "drop" }
        );
        let _lossy = Change::new(&lose, "tc qdisc del dev rdma0 clsact");
        expect(&[], (&server.address, ""), "tcp", &["[timed_out, not rdma", "auto.timeout"]);
        shell(&format!("tc -s filter show dev rdma0 {way} | grep -q 'Sent [1-9]'"));
    }
}

fn rdma_whose_packets_would_not_fit_gives_tcp(net: &Net) {
    let server = Process::remote_over(net.transport, "", Node::echo);
    let _jumbo = Change::new("ip link set rdma0 mtu 4200", "ip link set rdma0 mtu 1500");
    expect(&[], (&server.address, ""), "tcp", &["[failed, not rdma", "MTU is 4096", "1024"]);
}
