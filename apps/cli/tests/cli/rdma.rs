//! The commands over RDMA. These need `SIDELANE_TEST_IP`, the address of an RDMA device of this host.

use super::*;

pub fn address() -> String {
    format!("rdma://{}:0", std::env::var("SIDELANE_TEST_IP").unwrap())
}

#[test]
#[ignore = "needs an RDMA device"]
fn every_operation_verifies_at_every_size() {
    let (_server, address) = Running::server(&address());
    verify_everything("rdma", &address, SIZES, "32 2049 1048577");
}

#[test]
#[ignore = "needs an RDMA device"]
fn every_operation_works_asleep() {
    let (_server, address) = Running::server(&format!("{} --idle sleep", address()));
    for op in OPS {
        expect_clean_run(
            "rdma",
            "latency",
            op,
            "4KiB",
            &format!("--idle sleep --connect {address}"),
        );
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn deaths() {
    a_client_reports_its_servers_death(&address());
    a_server_outlives_killed_clients(&address(), 4);
}
