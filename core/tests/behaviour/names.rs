//! Addresses on an ordinary host: files that others remove, other users, and names with several IP
//! addresses.

use std::path::Path;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sidelane::stream::{self, Stream};
use sidelane::{CloseReason, ConnectOptions, raw};

use crate::harness::*;

tests! {
    SHM: row_37_a_server_removes_only_its_own_files, row_38_a_listener_puts_its_files_back,
        row_38_a_stream_listener_puts_its_files_back, row_39_a_server_that_cannot_map_its_client_says_so,
        row_39_a_server_that_cannot_take_its_clients_descriptors_says_so;
    RDMA: row_31_a_loopback_address_is_not_taken_for_every_address;
    GUEST_SHM: row_39_another_users_socket_and_a_read_only_directory_are_named;
    GUEST_RDMA: row_32_each_address_of_a_name_is_tried;
}

fn row_31_a_loopback_address_is_not_taken_for_every_address(_: &Net) {
    for host in ["127.0.0.1", "127.1.2.3", "localhost", "[::1]", "[::ffff:127.0.0.1]"] {
        let address = format!("rdma://{host}:0");
        for error in [
            Node::new("").listen(&address).unwrap_err().to_string(),
            stream::Listener::bind_with(&address, &config("")).unwrap_err().to_string(),
            raw::Listener::bind(&address, &[], &[], &config("")).unwrap_err().to_string(),
        ] {
            assert!(error.contains("loopback") && error.contains("shm://"), "{error}");
        }
    }
}

fn row_32_each_address_of_a_name_is_tried(net: &Net) {
    // The first is this guest's own, and the second is on its link but nobody's.
    let hosts = net.directory.path().join("hosts");
    let lines = ["2001:db8::1", "2001:db8::99", &Net::ip()].map(|ip| format!("{ip} server\n"));
    std::fs::write(&hosts, lines.concat()).unwrap();
    let mount = format!("mount --bind {hosts:?} /etc/hosts; exec \"$0\" \"$@\"");
    let server = net.server("", Node::echo);
    let streams = stream::Listener::bind_with(net.address(), &config("")).unwrap();
    let by_name = |address: &str| address.replace(&Net::ip(), "server");
    let wrapper = ["unshare", "--mount", "sh", "-ec", &mount];
    let mut client =
        Process::wrapped(&wrapper, "client", &by_name(&server.address), "", |client| {
            let first =
                std::net::ToSocketAddrs::to_socket_addrs("server:1").unwrap().next().unwrap();
            assert!(first.is_ipv6(), "the test needs the name's first address to be IPv6");
            let address = client.address.clone();
            let conn = client.dial(&address);
            client.round_trip(conn, b"found");
            assert_eq!(client.refusal(&format!("{address}/absent")), CloseReason::NoSuchService);
            Stream::connect_with(hear(), &config("")).unwrap();
        });
    client.say(by_name(streams.local_addr().as_ref()));
    client.finish();
}

fn socket_in(net: &Net) -> (std::path::PathBuf, String) {
    let directory = net.directory.path().join("sockets");
    let address = format!("shm://{}/name", directory.display());
    (directory, address)
}

fn row_37_a_server_removes_only_its_own_files(net: &Net) {
    let (directory, address) = socket_in(net);
    let mut first = Process::server(&address, "", |_| drop(hear()));
    // So that it cannot put its files back first.
    first.freeze();
    std::fs::remove_dir_all(&directory).unwrap();
    let second = Process::server(&address, "", Node::echo);
    second.freeze();
    first.thaw();
    first.say("stop");
    first.finish();
    assert!(directory.join("name").exists() && directory.join(".name.lock").exists());
    second.thaw();
    let mut client = Node::new("");
    let conn = client.dial(&address);
    client.round_trip(conn, b"second");
}

/// Takes away each of a listener's files in turn, and expects it back.
fn clean_up_under(server: &mut Process, directory: &Path, mut reach: impl FnMut()) {
    assert_eq!(server.hear(), "logging");
    let removals: [fn(&Path) -> std::io::Result<()>; 3] = [
        |directory| std::fs::remove_file(directory.join("name")),
        |directory| std::fs::remove_file(directory.join(".name.lock")),
        |directory| std::fs::rename(directory, directory.with_extension("old")),
    ];
    for remove in removals {
        remove(directory).unwrap();
        while !server.hear().contains("reachable again") {}
        assert!(directory.join(".name.lock").exists());
        reach();
    }
}

fn row_38_a_listener_puts_its_files_back(net: &Net) {
    let (directory, address) = socket_in(net);
    let mut server = Process::server(&address, "", |server| {
        say_warnings();
        server.echo();
    });
    let mut client = Node::new("");
    clean_up_under(&mut server, &directory, || _ = client.dial(&address));

    // It never takes the name from a server that came meanwhile, but waits for it.
    server.freeze();
    std::fs::remove_dir_all(&directory).unwrap();
    let listener = client.listen(&address).unwrap();
    server.thaw();
    while !server.hear().contains("another process listens") {}
    listener.close();
    let conn = client.connect_with(&address, &ConnectOptions::new().wait_for_listener(DEADLINE));
    let conn = client.established(conn.unwrap());
    client.round_trip(conn, b"first");
}

fn row_38_a_stream_listener_puts_its_files_back(net: &Net) {
    let (directory, address) = socket_in(net);
    let mut server = Process::client(&address, "", |node| {
        let listener = stream::Listener::bind_with(&node.address, &config("")).unwrap();
        say_warnings();
        listener.incoming().for_each(|stream| drop(stream.unwrap()));
    });
    clean_up_under(&mut server, &directory, || {
        let client = Stream::connect_with(&address, &config("")).unwrap();
        client.set_read_timeout(Some(DEADLINE));
        assert_eq!(std::io::read_to_string(client).unwrap(), "");
    });
}

fn row_39_another_users_socket_and_a_read_only_directory_are_named(net: &Net) {
    let attempt = |wrapper: &[&str], address: &str| {
        let mut process = Process::wrapped(wrapper, "client", address, "", |node| {
            say(node.endpoint.listen(&node.address).unwrap_err());
        });
        process.hear()
    };
    let (directory, address) = socket_in(net);
    shell(&format!("chmod 755 {:?}; install -d -o 65534 {directory:?}", net.directory.path()));
    Process::server(&address, "", Node::echo).kill();
    let error = attempt(&["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"], &address);
    assert!(error.contains("belongs to user 0") && error.contains("remove it"), "{error}");

    // This program may be under /tmp itself.
    let mount =
        "cp \"$0\" /dev/shm/peer; mount -t tmpfs -o ro none /tmp; exec /dev/shm/peer \"$@\"";
    let error = attempt(
        &["env", "-u", "SIDELANE_DIR", "unshare", "--mount", "sh", "-ec", mount],
        "shm://name",
    );
    assert!(error.contains("Read-only") && error.contains("SIDELANE_DIR"), "{error}");
}

/// Why the server cannot take the client's half of a connection, once it has given its own.
fn failure_after_the_accept(net: &Net, client_settings: &str, server: Script) -> String {
    let (server, mut client) = (net.server("", server), Node::new(client_settings));
    match client.refusal(&server.address) {
        CloseReason::Unavailable(why) => why,
        other => panic!("{other}"),
    }
}

fn set_limit(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), ..getrlimit(resource) }).unwrap();
}

fn row_39_a_server_that_cannot_map_its_client_says_so(net: &Net) {
    let why = failure_after_the_accept(net, "pool.size=256MiB", |server| {
        let request = server.request();
        let statm = std::fs::read_to_string("/proc/self/statm").unwrap();
        let pages: u64 = statm.split(' ').next().unwrap().parse().unwrap();
        set_limit(Resource::As, pages * rustix::param::page_size() as u64 + 128 * MIB as u64);
        server.accept(request).unwrap();
        server.echo();
    });
    assert!(why.contains("ulimit -v"), "{why}");
}

fn row_39_a_server_that_cannot_take_its_clients_descriptors_says_so(net: &Net) {
    let why = failure_after_the_accept(net, "", |server| {
        let request = server.request();
        set_limit(Resource::Nofile, 64);
        let mut hoard = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/").ok()));
        // Enough for its own ring and eventfd, and too few for the three that the client passes.
        hoard.truncate(hoard.len() - 3);
        server.accept(request).unwrap();
        server.linger(DEADLINE + Duration::from_secs(1));
    });
    assert!(why.contains("peer's descriptors") && why.contains("ulimit -n"), "{why}");
}
