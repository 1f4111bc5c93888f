//! `sidelane stream`, against itself and against rdma-core's programs.

use std::io::Read;
use std::process::Command;

use super::{Running, binary, command, eventually, expect_failure, success, text};

/// Runs a test between two programs, and gives the client's table.
pub fn between(server: &[&str], client: &[&str], place: &str, test: &str) -> String {
    between_when(|| (), server, client, place, test)
}

/// The same, with no client before `await_server` has returned.
pub fn between_when(
    await_server: impl FnOnce(),
    server: &[&str],
    client: &[&str],
    place: &str,
    test: &str,
) -> String {
    let start = |program: &[&str], role| {
        let arguments = [role].into_iter().chain(place.split(' ')).chain(test.split(' '));
        Running::spawn(Command::new(program[0]).args(&program[1..]).args(arguments))
    };
    let (listening, mut table) = (start(server, "-b"), String::new());
    await_server();
    eventually("the server listens", || {
        let output = start(client, "-s").output();
        // When rstream polls a refused connection, it prints whatever `errno` happens to hold.
        let said = [text(&output.stdout), text(&output.stderr)].concat();
        let is_early =
            ["refused", "rpoll:", "nobody listens"].iter().any(|sign| said.contains(sign));
        table = if is_early { String::new() } else { success(output) };
        !is_early
    });
    // rstream's status says nothing of a failed check, but it then prints no row.
    let rows = [&table, &success(listening.output())].map(|table| table.lines().count());
    assert!(rows[0] > 1 && rows[0] == rows[1], "{server:?} {client:?} {test}: {table}");
    table
}

mod shm {
    use super::*;

    #[test]
    fn custom_tests_verify_and_print_the_table() {
        let (directory, binary) = (tempfile::tempdir().unwrap(), binary());
        let (ours, place) =
            ([&binary, "stream"], format!("shm://{}/s", directory.path().display()));
        let table = between(&ours, &ours, &place, "-T v -T b -S 100 -C 10 -I 2000");
        assert!(table.starts_with(
            "name      bytes   xfers   iters   total       time     Gb/sec    usec/xfer\n\
             custom    100     10      2k      3.8m    "
        ));
        between(&ours, &ours, &place, "-T verify -S 4194305 -C 3 -B 4k");
        let names = between(&ours, &ours, &place, "-T b");
        let names: Vec<_> = names.lines().skip(1).filter_map(|row| row.split(' ').next()).collect();
        assert_eq!(names.join(" "), "64_lat 4k_lat 64k_lat 1m_lat 64_bw 4k_bw 64k_bw 1m_bw");
    }

    #[test]
    fn bad_input_gets_one_line() {
        let fails = |arguments: &str, status, part| {
            let output = command(&format!("stream {arguments}")).output().unwrap();
            assert_eq!(text(&output.stdout), "");
            expect_failure(&output, status, &[part]);
        };
        fails("-S 0", 2, "from 1 byte");
        fails("-T x", 2, "verify");
        fails("-s shm://a/b", 2, "no service name");
        fails("-s shm://x -T s", 2, "needs a host");
        fails("-s shm:///nonexistent/socket", 1, "nobody listens");
    }
}

mod tcp {
    use super::*;

    #[test]
    fn our_stream_verifies_against_plain_sockets_in_both_roles() {
        // An address of this process's own, where no other test can have the port.
        let host = std::net::Ipv4Addr::from(127 << 24 | 1 << 23 | std::process::id()).to_string();
        let address = format!("tcp://{host}:7471");
        let (ours, plain) = (address.as_str(), &*format!("{host} -T s"));
        for (server, client) in [(ours, plain), (plain, ours), (ours, ours)] {
            let test = "-T v -T b -S 1048573 -C 8 -I 2";
            let mut server = Running::start(&format!("stream -b {server} {test}"));
            server.0.stderr.as_mut().unwrap().read_exact(&mut [0; "listening".len()]).unwrap();
            let table = success(command(&format!("stream -s {client} {test}")).output().unwrap());
            assert!(table.contains("custom") && success(server.output()).contains("custom"));
        }
    }
}

mod rdma {
    use super::*;

    fn place(port: u16) -> String {
        format!("{} -p {port}", std::env::var("SIDELANE_TEST_IP").unwrap())
    }

    #[test]
    #[ignore = "needs an RDMA device"]
    fn rstream_verifies_against_us_in_both_roles() {
        let (binary, mut ports) = (binary(), 17_000..);
        let (ours, theirs): (&[&str], &[&str]) = (&[&binary, "stream"], &["rstream"]);
        let tests = [
            "-S 16 -C 1 -I 200",
            "-S 17 -C 70000",
            "-S 4097 -C 50 -I 3 -T b -B 4096",
            "-S 65537 -C 20 -T a",
            "-S 1048573 -C 2",
            "-S 4194304 -C 1 -T b",
        ];
        for test in tests {
            let tables = [(ours, theirs), (theirs, ours)].map(|(server, client)| {
                between(server, client, &place(ports.next().unwrap()), &format!("-T v {test}"))
            });
            // The heading, and the row up to its times.
            assert_eq!(tables[0][..117], tables[1][..117]);
        }
    }

    /// Our stream has no TCP side, so only RDMA can have carried the bytes.
    #[test]
    #[ignore = "needs an RDMA device"]
    fn a_program_under_librspreload_talks_to_our_stream() {
        let library =
            format!("/usr/lib/{}-linux-gnu/rsocket/librspreload.so", std::env::consts::ARCH);
        let (binary, preload) = (binary(), format!("LD_PRELOAD={library}"));
        let (ours, theirs): (&[&str], &[&str]) =
            (&[&binary, "stream"], &["env", &preload, "rstream", "-T", "s"]);
        between(ours, theirs, &place(17_100), "-T v -T b -S 5000 -C 100");
        between(theirs, ours, &place(17_101), "-T v -T b -S 5000 -C 100");
    }
}
