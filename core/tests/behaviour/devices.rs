//! What a device asks of memory and of the process, and devices that change under a listener.
#![allow(unsafe_code)]

use sidelane::{ConnectOptions, Hello, Piece, Rights, Window};

use crate::harness::*;

tests! {
    RDMA: memory_that_a_card_may_not_write_can_still_be_read,
        a_driver_that_is_told_of_one_thread_is_refused;
    GUEST_RDMA: a_listener_and_a_reconnecting_client_survive_a_bonds_failover,
        a_connection_on_one_device_does_not_hold_up_the_removal_of_another;
    REMOVAL: listeners_and_reconnecting_clients_survive_the_only_devices_removal,
        processes_with_no_connection_let_a_device_go;
}

/// Linux refuses to pin it for writing, as it does a mapped file with dirty tracking.
fn unwritable(bytes: &[u8], rights: Rights) -> Window {
    let mut memory = memmap2::MmapMut::map_anon(bytes.len()).unwrap();
    memory.copy_from_slice(bytes);
    let start = memory.as_mut_ptr();
    let window = Window::adopt(memory, rights).unwrap();
    // SAFETY: the window has the mapping, and the test has no CPU write to it.
    assert_eq!(unsafe { libc::mprotect(start.cast(), bytes.len(), libc::PROT_READ) }, 0);
    window
}

fn memory_that_a_card_may_not_write_can_still_be_read(net: &Net) {
    let (mut client, conn, _server) = net.pair("", |server| {
        let open = Window::new(64 * KIB, Rights::READ | Rights::WRITE).unwrap();
        let conn = server.admit_with(&Hello::new().window(&open));
        // Its pages do not exist yet, and the card must have those that are written later.
        let untouched =
            Window::adopt(memmap2::MmapMut::map_anon(64 * KIB).unwrap(), Rights::READ).unwrap();
        for window in [&unwritable(&payload(64 * KIB, 1), Rights::READ), &untouched] {
            server.send_window(conn, window, &[]).unwrap();
        }
        server.receive();
        untouched.write(0, &payload(64 * KIB, 2)).unwrap();
        server.post(conn, b"written");
        server.echo();
    });
    let windows = [(); 2].map(|()| wait_for!(client, Seen::Window(window, _) => window));
    client.post(conn, b"granted");
    client.receive();
    for (window, seed) in windows.iter().zip(1..) {
        assert!(client.fetch(window, 0, 64 * KIB) == payload(64 * KIB, seed));
    }

    let (open, source) =
        (client.hello_window.unwrap(), unwritable(&payload(64 * KIB, 3), Rights::READ));
    client.write_many(&open, &source, &[Piece { local: 0, remote: 0, len: 64 * KIB }], 0).unwrap();
    wait_for!(client, Seen::Transferred(_, result) => result).unwrap();
    assert!(client.fetch(&open, 0, 64 * KIB) == payload(64 * KIB, 3));

    client.send_window(conn, &unwritable(&[0; 8], Rights::WRITE), &[]).unwrap();
    let reason = client.closed(conn).to_string();
    assert!(reason.contains("will not pin") && reason.contains("Rights::READ"), "{reason}");
}

fn a_driver_that_is_told_of_one_thread_is_refused(net: &Net) {
    Process::wrapped(&["env", "MLX5_SINGLE_THREADED=1"], "client", &net.address(), "", |client| {
        let listening = client.endpoint.listen(&client.address).unwrap_err().to_string();
        let dialling = client.refusal(&client.address.replace(":0", ":1")).to_string();
        for error in [listening, dialling] {
            assert!(error.contains("MLX5_SINGLE_THREADED") && error.contains("unset"), "{error}");
        }
    })
    .finish();
}

/// Says when it has been answered, at first and after each reconnection.
fn stay_connected(client: &mut Node) {
    // Its atomics are bound to the first device that it is granted on.
    let hello = Hello::new().window(&Window::new(8, Rights::ALL).unwrap());
    let options = ConnectOptions::new().hello(hello).reconnect();
    client.endpoint.connect_with(&client.address, &options).unwrap();
    loop {
        match client.next() {
            Seen::Connected(conn, _) => drop(client.send(conn, &payload(100 * KIB, 0))),
            Seen::Message(_, _, body) if body == payload(100 * KIB, 0) => say("answered"),
            Seen::Closed(_, _, Some(_)) => {}
            other => panic!("{other:?}"),
        }
    }
}

fn a_listener_and_a_reconnecting_client_survive_a_bonds_failover(_: &Net) {
    shell(
        "ip link add bond1 type bond mode active-backup fail_over_mac active
           ip link add cable1 type veth peer name far1; ip link add cable2 type veth peer name far2
           for n in 1 2; do ip link set far$n up; ip link set cable$n master bond1; done
           ip address add 192.0.2.129/32 dev bond1; ip link set bond1 up
           rdma link add rxe1 type rxe netdev bond1",
    );
    let server = Process::server("rdma://192.0.2.129:0", "", Node::echo);
    let listening_id = || {
        let ids = std::process::Command::new("rdma")
            .args(["resource", "show", "cm_id", "link", "rxe1/1"])
            .output();
        let ids = String::from_utf8(ids.unwrap().stdout).unwrap();
        ids.lines().find(|id| id.contains("LISTEN")).map(str::to_owned)
    };
    let mut client = Process::client(&server.address, "", stay_connected);
    assert_eq!(client.hear(), "answered");
    let before = listening_id().unwrap();
    shell("ip link set bond1 type bond active_slave cable2");
    eventually("it listens anew", || listening_id().is_some_and(|id| id != before));
    assert_eq!(client.hear(), "answered");
    drop((client, server));
    shell("rdma link delete rxe1; for link in bond1 cable1 cable2; do ip link delete $link; done");
}

/// Linux ends the removal of a software device only once no process has it open.
fn remove(device: &str) {
    let mut removal =
        std::process::Command::new("rdma").args(["link", "delete", device]).spawn().unwrap();
    eventually("the removal ends", || removal.try_wait().unwrap().is_some());
    assert!(removal.wait().unwrap().success());
}

fn replace_the_only_device() {
    let driver = if std::fs::exists("/sys/class/infiniband/siw0").unwrap() { "siw" } else { "rxe" };
    remove(&format!("{driver}0"));
    shell(&format!("rdma link add {driver}0 type {driver} netdev rdma0"));
}

/// A server at every address, and the one at which to reach it.
fn server_everywhere() -> (Process, String) {
    let server = Process::server("rdma://0.0.0.0:0", "", Node::echo);
    let address = server.address.replace("0.0.0.0", &Net::ip());
    (server, address)
}

fn listeners_and_reconnecting_clients_survive_the_only_devices_removal(net: &Net) {
    let (bound, (unbound, address)) = (net.server("", Node::echo), server_everywhere());
    let mut clients = [&bound.address, &address].map(|to| Process::client(to, "", stay_connected));
    let pids = [&bound, &unbound, &clients[0], &clients[1]].map(Process::pid);
    let mut expect_answers = || clients.iter_mut().for_each(|it| assert_eq!(it.hear(), "answered"));
    expect_answers();
    let held = pids.map(resources);
    for _ in 0..3 {
        replace_the_only_device();
        expect_answers();
    }
    eventually("nothing is left of the old devices", || pids.map(resources) == held);
}

/// Has one connection, and goes on polling without any.
fn visit(client: &mut Node) {
    let conn = client.dial(&client.address.clone());
    client.round_trip(conn, &payload(100 * KIB, 0));
    client.close(conn);
    client.closed(conn);
    say("visited");
    client.echo();
}

fn processes_with_no_connection_let_a_device_go(_: &Net) {
    let [(_unvisited, first), (_visited, second)] = [(); 2].map(|()| server_everywhere());
    let mut client = Process::client(&second, "", visit);
    client.hear();
    replace_the_only_device();
    for address in [first, second] {
        assert_eq!(Process::client(&address, "", visit).hear(), "visited");
    }
}

fn a_connection_on_one_device_does_not_hold_up_the_removal_of_another(net: &Net) {
    shell("ip link add spare type veth peer name far; rdma link add rxe2 type rxe netdev spare");
    let (mut client, conn, _server) = net.pair("", Node::echo);
    remove("rxe2");
    client.round_trip(conn, &payload(100 * KIB, 0));
    shell("ip link delete spare");
}
